"""Requirements files are read as pip reads them, and bad ones are refused with their place."""

import pytest

from burstlane.model.errors import InputError
from burstlane.storage.software.requirements import read_requirements


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_pip_compile_or_windows_writes_it(tmp_path, encoding):
    text = "-ihttps://index.example/simple\r\nnumpy==2.1 \\\r\n  --hash=sha256:00  # via café\r\n"
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    found = read_requirements(["requirements.txt", "tqdm"], tmp_path)
    assert (found.files, found.lines, found.by_name_only) == (["requirements.txt"], ["tqdm"], True)
    assert found.options == {"--index-url": ["https://index.example/simple"]}


@pytest.mark.parametrize(
    "line",
    [".", "-e .[dev]", "libs/own", "own @ https://x.example/a.zip", "git+ssh://x/y", "-f wheels"],
)
def test_what_a_name_does_not_pin_is_never_reused(tmp_path, line):
    assert not read_requirements([line], tmp_path).by_name_only


@pytest.mark.parametrize(
    ("entry", "text", "message"),
    [
        ("numpy torch", None, "'numpy torch' is not a requirement"),
        ("absent.txt", None, "has no absent.txt"),
        ("/etc/requirements.txt", None, "Name the file from the workload's folder"),
        ("r.txt", "numpy\n\ntorch=2.1", r"r\.txt:3: 'torch=2\.1' is not a requirement"),
        ("r.txt", "-r ../shared.txt", r"r\.txt:1: .* is outside the workload's folder"),
        ("r.txt", "--no-cache-dir", "not an option of a requirements file"),
        ("r.txt", "--index-url", "needs a value"),
        ("environment.yml", "name: a", "is for conda"),
        ("poetry.lock", "", "Name the pyproject.toml"),
        ("pyproject.toml", "[tool.ruff]", r"no \[project\] table"),
        ("pyproject.toml", "[project]\ndependencies = 3", "list of text"),
        ("pyproject.toml", '[project]\nrequires-python = "3.11"', "like `>=3.10`"),
    ],
)
def test_what_no_node_could_install_is_refused_with_its_place(tmp_path, entry, text, message):
    if text is not None:
        (tmp_path / entry).write_text(text)
    with pytest.raises(InputError, match=message):
        read_requirements([entry], tmp_path)
