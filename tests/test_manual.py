"""The manual's examples work, and its links lead somewhere."""

import re
import subprocess

import pytest

from burstlane.cli.main import main
from scripts.write_reference import pages
from tests.support.parts import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
PAGES += REPOSITORY.glob("examples/**/*.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def typed(live, commands):
    env = live.env | {"BROWSER": "true"}
    done = subprocess.run(
        ["bash", "-ec", commands], cwd=live.folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_first_burst(live):
    printed = typed(live, "".join(blocks("docs/start/first-burst.md", "sh")))
    assert "warning" not in printed
    assert "on london" in printed and "residency" in printed and "/sign-in/link" in printed


def test_the_readmes_first_job(live):
    typed(live, blocks("README.md", "sh")[1].partition("\n")[2])  # It is installed already.
    assert (live.folder / "first/outputs/hello/hello.txt").read_text().startswith("hello from ")


@pytest.mark.parametrize(
    "text",
    [
        *blocks("docs/tasks/run/jobs.md", "yaml"),
        *blocks("docs/tasks/clusters/configuration.md", "yaml"),
    ],
)
def test_example_files_are_valid(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    assert main(["check", str(tmp_path / "example.yaml")]) == 0


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_nothing_says_to_fetch_burstlane_from_a_registry():
    """Whatever has that name there is not ours."""
    by_name = re.compile(r"burstlane\[\S+\]|pip install ['\"]?burstlane\b")
    files = [*PAGES, *REPOSITORY.glob("src/**/*.py")]
    assert [file for file in files if by_name.search(file.read_text())] == []


def test_the_reference_is_what_the_code_says():
    stale = [path for path, text in pages().items() if (REPOSITORY / path).read_text() != text]
    assert stale == [], "run `make schemas`"


def test_each_field_failure_has_a_test():
    rows = re.findall(
        r"(?m)^\| ([A-Z]\d) \|", (REPOSITORY / "docs/internals/field-failures.md").read_text()
    )
    tests = "".join(it.read_text() for it in REPOSITORY.glob("tests/**/test_*.py"))
    assert len(rows) == 31
    assert [row for row in rows if f"def test_{row.lower()}_" not in tests] == []
