"""A workload's `requirements` are read on submission, to refuse bad ones, and on a node."""

import re
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from burstlane.model.errors import InputError
from burstlane.storage.text_files import read_text

MAX_FILES = 100

_FILE_SUFFIXES = (".txt", ".in", ".pip", ".lock", ".toml", ".cfg", "setup.py", ".yml", ".yaml")
_ARCHIVE_SUFFIXES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-f": "--find-links",
    "-i": "--index-url",
}
_OPTIONS_WITH_A_VALUE = (
    *_SHORT_OPTIONS.values(),
    *("--extra-index-url", "--trusted-host", "--no-binary", "--only-binary", "--use-feature"),
)
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")


@dataclass
class Requirements:
    """Says what is to be installed. Files are named from the workload's folder."""

    # The entries that are not files, each a line as in a requirements file.
    lines: list[str] = field(default_factory=list)
    # The files that the workload names, and the text of those and of all that they include.
    files: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    # pip's options by their long names, with each value that they were given.
    options: dict[str, list[str]] = field(default_factory=dict)
    # The Python versions that a pyproject.toml allows, and the uv.lock beside it.
    python: str | None = None
    lock_file: str | None = None
    # False if a package comes from a folder or a URL, whose content the texts say nothing about.
    by_name_only: bool = True


def read_requirements(entries: Sequence[str], folder: Path) -> Requirements:
    """Read the entries and their files. An error names the file and line at fault."""
    reader = _RequirementsReader(folder)
    for entry in entries:
        for _, line in _logical_lines(entry):
            if _names_a_file(line, folder):
                reader.found.files.append(reader.read_file(folder, line, "`requirements`"))
            else:
                reader.read_line(line, "`requirements`", folder)
                reader.found.lines.append(line)
    return reader.found


class _RequirementsReader:
    """Collects the requirements of lines and files, and follows the files that they include."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.found = Requirements()

    def read_file(self, beside: Path, given: str, named_by: str) -> str:
        """Read a file of requirements, once, and return its name from the workload's folder."""
        if given.startswith(("/", "~")):
            raise InputError(
                f"{named_by}: a node has no {given}. Name the file from the workload's folder."
            )
        path = beside / given
        name = self._name_of(path, named_by)
        if name in self.found.texts:
            return name
        if len(self.found.texts) >= MAX_FILES:
            raise InputError(f"{named_by}: this makes over {MAX_FILES} files. Join some of them.")
        if path.suffix in (".yml", ".yaml"):
            raise InputError(
                f"{named_by}: {name} is for conda. Make that environment here and name it in "
                "`environment`, or list its Python packages in a requirements.txt."
            )
        if path.name in ("uv.lock", "poetry.lock", "pdm.lock", "Pipfile", "Pipfile.lock"):
            raise InputError(
                f"{named_by}: {name} is not a requirements file. Name the pyproject.toml, "
                "or export a requirements.txt from it."
            )
        text = self.found.texts[name] = read_text(path)
        if path.name == "pyproject.toml":
            self._read_project(path, name, text)
        elif path.suffix in (".toml", ".cfg", ".py"):
            self.found.by_name_only = False
        else:
            for number, line in _logical_lines(text):
                self.read_line(line, f"{name}:{number}", path.parent)
        return name

    def read_line(self, line: str, where: str, beside: Path) -> None:
        if line.startswith("-"):
            for option, value in _options(line, where):
                self._read_option(option, value, where, beside)
        elif not _is_by_name(re.split(r"\s+--", line)[0], where):
            self.found.by_name_only = False

    def _read_option(self, option: str, value: str, where: str, beside: Path) -> None:
        self.found.options.setdefault(option, []).append(value)
        is_on_the_web = value.startswith(("http://", "https://"))
        includes = option in ("--requirement", "--constraint")
        if includes and not is_on_the_web:
            self.read_file(beside, value, where)
        elif includes or option == "--editable" or (option == "--find-links" and not is_on_the_web):
            self.found.by_name_only = False

    def _read_project(self, path: Path, name: str, text: str) -> None:
        """Check a pyproject.toml, and note its Python versions and its uv.lock."""
        try:
            document = tomllib.loads(text)
            project = document.get("project", {})
            listed = [] if "dependencies" in project.get("dynamic", ()) else project
            sources = document.get("tool", {}).get("uv", {}).get("sources", {})
            by_name = [_is_by_name(line, name) for line in project.get("dependencies", ())]
            self.found.python = _python_versions(project.get("requires-python"), name)
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{name}: {error}. Correct that line.") from None
        except (AttributeError, TypeError):
            raise InputError(f"{name}: `project.dependencies` has to be a list of text.") from None
        if not project and "build-system" not in document:
            raise InputError(
                f"{name} has no [project] table, so it lists no packages. "
                "Add one with `dependencies`, or name a requirements.txt."
            )
        if (
            not listed
            or not all(by_name)
            or any("index" not in source for source in sources.values())
        ):
            self.found.by_name_only = False
        if (lock := path.with_name("uv.lock")).is_file():
            self.found.lock_file = self._name_of(lock, name)
            self.found.texts[self.found.lock_file] = lock.read_text(errors="replace")

    def _name_of(self, path: Path, named_by: str) -> str:
        real = path.resolve()
        if not real.is_relative_to(self._folder):
            raise InputError(
                f"{named_by}: {path} is outside the workload's folder, so it is not sent. "
                "Copy it into the folder."
            )
        name = str(real.relative_to(self._folder))
        if not real.is_file():
            raise InputError(f"{named_by}: the workload's folder has no {name}. Check the path.")
        return name


def _names_a_file(entry: str, folder: Path) -> bool:
    if entry.startswith("-") or "://" in entry or entry.endswith(_ARCHIVE_SUFFIXES):
        return False
    if entry.endswith(_FILE_SUFFIXES) or Path(entry).name == "Pipfile":
        return True
    return "/" in entry and len(entry) < 200 and (folder / entry).is_file()


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, without comments, and with continuations joined."""
    pending, first = "", 0
    for number, physical in enumerate([*text.splitlines(), ""], 1):
        first = first if pending else number
        content = re.sub(r"(^|\s)#.*", "", physical).rstrip()
        pending += content.removesuffix("\\")
        if not content.endswith("\\"):
            if line := pending.strip():
                yield first, line
            pending = ""


def _options(line: str, where: str) -> Iterator[tuple[str, str]]:
    """Yield the pip options on a line by their long names, each with its value."""
    try:
        words = iter(shlex.split(line))
    except ValueError:
        raise InputError(f"{where}: a quote is not closed. Close it.") from None
    for word in words:
        if word[:2] in _SHORT_OPTIONS:
            option, value = _SHORT_OPTIONS[word[:2]], word[2:].removeprefix("=")
        else:
            option, _, value = word.partition("=")
        if option in _OPTIONS_WITH_A_VALUE and not (value := value or next(words, "")):
            raise InputError(f"{where}: {option} needs a value. Add it.")
        if option not in (*_OPTIONS_WITH_A_VALUE, *_FLAGS):
            raise InputError(
                f"{where}: {word[:80]!r} is not an option of a requirements file. Remove it."
            )
        yield option, value
        if option == "--editable":
            return  # The rest of the line belongs to that package.


def _is_by_name(line: str, where: str) -> bool:
    """Return whether the package comes from an index. Raise if the line names no package."""
    from packaging.requirements import InvalidRequirement, Requirement

    if line.endswith(_ARCHIVE_SUFFIXES) or re.match(r"\.|[\w.~+:-]*/|.*\$\{", line):
        return False
    try:
        return Requirement(line).url is None
    except InvalidRequirement:
        raise InputError(
            f"{where}: {line[:80]!r} is not a requirement. Write one a line, like `numpy==2.1`."
        ) from None


def _python_versions(given: str | None, where: str) -> str | None:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return str(SpecifierSet(given)) if given else None
    except InvalidSpecifier:
        raise InputError(f"{where}: write `requires-python` like `>=3.10`.") from None
