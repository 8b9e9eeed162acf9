"""This module chooses which files of a workload's folder are sent with it."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from burstlane.model.errors import InputError

_OUR_IGNORE_FILE = ".burstlaneignore"
_IGNORE_FILES = (".gitignore", _OUR_IGNORE_FILE)
# Beside git's own, what a download of outputs leaves: its record, or what had arrived of it.
_NEVER_SENT = re.compile(r"\.git|\.burstlane-outputs\.json|\.burstlane-\w+\.part")


class _Rules(NamedTuple):
    """Holds the patterns of one ignore file."""

    file: Path
    patterns: Any


class _Repository:
    """Says what git tracks in one repository."""

    def __init__(self, root: Path, warnings: list[str]) -> None:
        self._root, self._warnings = root, warnings

    def tracks(self, path: Path) -> bool:
        """Return whether git tracks this file, or something in this folder."""
        return os.fsencode(path.relative_to(self._root)) in self._tracked

    @cached_property
    def _tracked(self) -> set[bytes]:
        """Return the paths that git tracks, with the folders above them."""
        if not ((self._root / ".git").is_file() or (self._root / ".git/index").exists()):
            return set()
        # In a hook or under `git rebase --exec`, GIT_DIR and its like name another repository.
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        words = ["git", "-c", "core.fsmonitor=", "ls-files", "-z"]
        try:
            done = subprocess.run(words, cwd=self._root, env=env, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            said = os.fsdecode(getattr(error, "stderr", b"")).strip().partition("\n")[0] or error
            self._warnings.append(
                f"git can't say what it tracks in {self._root} ({said}), so nothing that "
                ".gitignore matches is sent."
            )
            return set()
        tracked = set()
        for name in done.stdout.split(b"\0"):
            while name and name not in tracked:
                tracked.add(name)
                name = name.rpartition(b"/")[0]
        return tracked


class CodeSelection:
    """Yields what git tracks, unless .burstlaneignore lists it or it is `private`.

    Of the rest, what either ignore file lists stays behind, as do environments and bytecode.
    """

    def __init__(self, folder: Path, private: Collection[Path] = ()) -> None:
        self._folder, self._private = folder.resolve(), private
        self.warnings: list[str] = []

    def __iter__(self) -> Iterator[Path]:
        """Yield files, links and folders in order of name, each folder before what it holds."""
        folder = self._folder
        root = next(
            (place for place in (folder, *folder.parents) if (place / ".git").exists()), folder
        )
        above = [place for place in reversed(folder.parents) if place.is_relative_to(root)]
        rules = [rule for place in above for rule in _rules_in(place)]
        # Somebody who submits from an ignored folder wants its files sent.
        rules = [] if _is_ignored(folder, True, rules) else rules
        return self._walk(folder, rules, _Repository(root, self.warnings), only_tracked=False)

    def _walk(
        self, folder: Path, rules: list[_Rules], repository: _Repository, only_tracked: bool
    ) -> Iterator[Path]:
        """Yield what is sent of one folder. In an ignored one, only tracked files are."""
        rules = rules + _rules_in(folder)
        ours = [rule for rule in rules if rule.file.name == _OUR_IGNORE_FILE]
        if folder != self._folder and (folder / ".git").exists():
            repository = _Repository(folder, self.warnings)
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir() and not path.is_symlink()
            if (
                _NEVER_SENT.fullmatch(path.name)
                or path in self._private
                or (is_folder and _is_a_home(path))
            ):
                continue
            unwanted = only_tracked or _is_ignored(path, is_folder, rules)
            unwanted = unwanted or (is_folder and _is_generated(path))
            if unwanted and (_is_ignored(path, is_folder, ours) or not repository.tracks(path)):
                continue
            if is_folder:
                yield path
                yield from self._walk(path, rules, repository, only_tracked=unwanted)
            elif path.is_symlink() or path.is_file():
                yield path


def _is_a_home(folder: Path) -> bool:
    """Return whether this is the BURSTLANE_HOME of any installation."""
    return (folder / "burstlane.db").exists() or (
        (folder / "server.lock").exists() and (folder / "store").is_dir()
    )


def _is_generated(folder: Path) -> bool:
    return folder.name == "__pycache__" or (folder / "pyvenv.cfg").exists()


def _rules_in(folder: Path) -> list[_Rules]:
    """Return the patterns of the ignore files that lie in a folder."""
    files = [folder / name for name in _IGNORE_FILES if (folder / name).is_file()]
    if not files:
        return []
    from pathspec import GitIgnoreSpec

    rules = []
    for file in files:
        try:
            lines = file.read_text("utf-8-sig", "replace").splitlines()
            rules.append(_Rules(file, GitIgnoreSpec.from_lines(lines)))
        except ValueError as error:
            raise InputError(f"{file}: {error}. Correct that line.") from None
    return rules


def _is_ignored(path: Path, is_folder: bool, rules: list[_Rules]) -> bool:
    for file, patterns in reversed(rules):
        name = f"{path.relative_to(file.parent)}{'/' if is_folder else ''}"
        if (verdict := patterns.check_file(name).include) is not None:
            return bool(verdict)
    return False
