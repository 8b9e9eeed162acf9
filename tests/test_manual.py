"""The manual's examples work, and the pages and files that it names exist."""

import re
import subprocess

import pytest

from burstlane.cli.main import main
from scripts.write_reference import anchor_of, pages
from tests.support.parts import REPOSITORY

MANUAL = sorted(REPOSITORY.glob("docs/**/*.md"))
PAGES = sorted([*REPOSITORY.glob("*.md"), *MANUAL, *REPOSITORY.glob("examples/**/*.md")])
PACKAGE = REPOSITORY / "src/burstlane"


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def prose(page):
    """Return a page's text without its blocks of code."""
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    """Return the file and the anchor of each link on a page that stays in the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in found]


def anchors(page):
    return {anchor_of(heading) for heading in re.findall(r"(?m)^#+ (.*)", prose(page))}


def run_in_shell(live, commands):
    env = live.env | {"BROWSER": "true"}
    done = subprocess.run(
        ["bash", "-ec", commands], cwd=live.folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_first_burst(live):
    printed = run_in_shell(live, "".join(blocks("docs/start/first-burst.md", "sh")))
    assert "warning" not in printed
    assert "on london" in printed and "residency" in printed and "/sign-in/link" in printed


def test_the_readmes_first_job(live):
    # The block's first line installs burstlane, which is installed already.
    run_in_shell(live, blocks("README.md", "sh")[1].partition("\n")[2])
    assert (live.folder / "first/outputs/hello/hello.txt").read_text().startswith("hello from ")


@pytest.mark.parametrize(
    "page",
    [
        "concepts/data",
        "concepts/deadlines",
        "concepts/fairness",
        "concepts/scaling",
        "tasks/clouds/aws",
        "tasks/clouds/sandbox",
        "tasks/clusters/clusters",
        "tasks/clusters/configuration",
        "tasks/govern/budgets",
        "tasks/run/jobs",
    ],
)
def test_example_files_are_valid(page, tmp_path):
    examples = blocks(f"docs/{page}.md", "yaml")
    assert examples
    for text in examples:
        (tmp_path / "example.yaml").write_text(text)
        assert main(["check", str(tmp_path / "example.yaml")]) == 0, text


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = REPOSITORY / "docs/README.md"
    listed = {index.resolve(), *(target for target, _ in links(index))}
    assert [name_of(page) for page in MANUAL if page.resolve() not in listed] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_source_paths_that_a_page_names_exist(page):
    """A path may start at the repository, or at any folder of the package."""
    named = re.findall(r"`([\w./-]+\.py|[\w.-]+/[\w./-]+\.sh)`", prose(page))
    if "internals" in page.parts or page.name == "CONTRIBUTING.md":
        named += re.findall(r"`([a-z_][a-z_/]*/)`", prose(page))
    else:
        # Elsewhere a bare file name, such as train.py, is one of the reader's own.
        named = [path for path in named if "/" in path]
    missing = [
        path
        for path in named
        if not (REPOSITORY / path).exists() and not any(PACKAGE.glob(f"**/{path}"))
    ]
    assert missing == []


def test_the_pages_that_the_code_names_exist():
    folders = ["src", "tests", "scripts", "benchmarks", "examples", "charts", "monitoring"]
    text_files = {".py", ".sh", ".yaml", ".yml", ".tf", ".txt", ".html", ".j2"}
    named = {
        page
        for folder in folders
        for file in (REPOSITORY / folder).rglob("*")
        if file.suffix in text_files
        for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(errors="replace"))
    }
    assert "docs/tasks/clouds/aws.md" in named
    assert [page for page in sorted(named) if not (REPOSITORY / page).exists()] == []


def test_nothing_says_to_fetch_burstlane_from_a_registry():
    """A package of that name on a registry is somebody else's."""
    by_name = re.compile(r"burstlane\[\S+\]|pip install ['\"]?burstlane\b")
    files = [*PAGES, *REPOSITORY.glob("src/**/*.py")]
    assert [file for file in files if by_name.search(file.read_text())] == []


def test_the_reference_is_what_the_code_says():
    stale = [path for path, text in pages().items() if (REPOSITORY / path).read_text() != text]
    assert stale == [], "Run `make schemas`."


def test_each_field_failure_has_a_test():
    page = (REPOSITORY / "docs/internals/testing.md").read_text()
    rows = re.findall(r"(?m)^\| ([A-Z]\d) \|", page)
    tests = "".join(file.read_text() for file in REPOSITORY.glob("tests/**/test_*.py"))
    assert len(rows) == 31
    assert [row for row in rows if f"def test_{row.lower()}_" not in tests] == []
