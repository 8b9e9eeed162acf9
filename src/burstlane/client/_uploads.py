"""A workload's folder, and the environments that it names, go with it from this machine."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burstlane.client._git import git_state
from burstlane.model.errors import InputError
from burstlane.model.limits import MAX_CODE_FILES
from burstlane.storage.downloads import Downloads, Provenance
from burstlane.storage.software.code import pack_files
from burstlane.storage.software.code_selection import CodeSelection

if TYPE_CHECKING:
    from burstlane.client._environments import Environments

_MOST_PROVENANCES = 1000


class Upload:
    """This selects the files that go with a submission, and finds the tiers that bind them."""

    def __init__(
        self,
        text: str,
        filename: str,
        folder: Path | None,
        home: Path,
        private: Collection[Path],
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """Raise an InputError if something that the workload needs can't go with it."""
        self._folder = folder.resolve() if folder else None
        self._downloads, self._private = Downloads(home), {home, *private}
        self._held: dict[str, dict[str, object]] = {}
        self.warnings: list[str] = []
        self.environments: Environments | None = None
        self._files = self._select(self._folder) if self._folder else []
        # Most files name neither, and reading them here would only slow a submission down.
        if overrides or "environment" in text or "requirements" in text:
            documents = documents_in(text, filename, overrides)
            self._find_environments(documents)
            check_requirements(documents, self._folder or Path(), set(self._files))

    def fields(self) -> dict[str, Any]:
        """Return the fields of a submission that say where its files come from."""
        fields: dict[str, Any] = {"folder": str(self._folder)} if self._folder else {}
        if git := self._folder and git_state(self._folder):
            fields["git"] = git
        if self._held:
            fields["downloads"] = list(self._held.values())[:_MOST_PROVENANCES]
        if self.environments:
            fields["environments"] = self.environments.last_sent()
            fields["environment_folders"] = [str(prefix) for prefix in self.environments.prefixes]
        return fields

    def pack(self) -> tuple[bytes, str] | None:
        """Return the folder's archive, and its digest."""
        if self._folder is None:
            return None
        archive = pack_files(self._folder, self._files)
        return archive, hashlib.sha256(archive).hexdigest()

    def _select(self, folder: Path) -> list[Path]:
        selection = CodeSelection(folder, self._private)
        files = list(islice(selection, MAX_CODE_FILES + 1))
        self.warnings += selection.warnings
        private = self._note_downloads(files)
        return [file for file in files if file not in private]

    def _find_environments(self, documents: list[Mapping[str, Any]]) -> None:
        """Find the environments, and refuse one that holds a dataset or burstlane's own files."""
        from burstlane.client._environments import Environments
        from burstlane.storage.software.environments import files_in

        self.environments = Environments(documents, self._folder or Path())
        for prefix in self.environments.prefixes:
            inside = {path for path in self._private if path.is_relative_to(prefix)}
            if inside := inside or self._note_downloads(files_in(prefix)):
                raise InputError(
                    f"The environment {prefix} holds {min(inside)}, which is a dataset or belongs "
                    "to burstlane, and may not travel with it. Move one of them."
                )

    def _note_downloads(self, files: Iterable[Path]) -> set[Path]:
        """Remember what binds the downloads among the files. Return those that may not be sent."""
        private = set()
        for file, provenance in self._downloads.among(files):
            if provenance.get("private"):
                private.add(file)
            else:
                self._hold(file, provenance)
        return private

    def _hold(self, file: Path, provenance: Provenance) -> None:
        inside = self._folder and file.is_relative_to(self._folder)
        name = str(file.relative_to(self._folder) if self._folder and inside else file)
        # One file stands for all that are bound alike.
        kind = repr((provenance["tiers"], provenance["datasets"]))
        self._held.setdefault(kind, {"file": ascii(name)[1:-1][-200:], **provenance})


def workdir_in(
    text: str, filename: str, overrides: Mapping[str, Any] | None, beside: Path
) -> Path | None:
    """Return the folder that `workdir` names, if any. A relative path starts at `beside`."""
    documents = [*documents_in(text, filename, overrides), overrides or {}]
    named = (document.get("workdir") for document in documents)
    folders = {(beside / Path(name).expanduser()).resolve() for name in named if type(name) is str}
    if len(folders) > 1:
        raise InputError(f"{filename} names several folders as `workdir`, but sends one. Keep one.")
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"`workdir` is {folder}, which is not a folder. Correct it.")
        return folder
    return None


def documents_in(
    text: str, filename: str, overrides: Mapping[str, Any] | None = None
) -> list[Mapping[str, Any]]:
    """Return the mappings in a workload file, or only the overrides if it is not valid YAML."""
    from burstlane.model.yaml.overrides import with_overrides
    from burstlane.model.yaml.tree import read_trees

    with suppress(InputError):  # The server says what is wrong, unless it is a batch script.
        trees = with_overrides(read_trees(text, filename), overrides)
        if documents := [tree.data for tree in trees if isinstance(tree.data, dict)]:
            return [*documents]
    return [overrides] if overrides else []


def check_requirements(
    documents: Iterable[Mapping[str, Any]], folder: Path, sent: Collection[Path] | None = None
) -> None:
    """Refuse `requirements` that no node could install, before anything is rented."""
    from burstlane.storage.software.requirements import read_requirements

    for document in documents:
        given = document.get("requirements") or []
        # The server says what is wrong with an entry that is not text.
        entries = [
            entry for entry in (given if isinstance(given, list) else [given]) if type(entry) is str
        ]
        found = read_requirements(entries, folder)
        for name in found.texts.keys() - {found.lock_file}:
            if sent is not None and folder / name not in sent:
                raise InputError(
                    f"`requirements` needs {name}, which is not sent. Submit the folder that holds "
                    f"it, and add the line `!{name}` to .burstlaneignore."
                )
