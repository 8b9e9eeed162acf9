"""Every bucket and hub that an input may come from is a `InputSource`, as it is defined here."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from burstlane.model.errors import InputError
from burstlane.model.workload.remote import MAX_INPUT_FILES


class RemoteFile(NamedTuple):
    """Describes one file of an input."""

    name: str  # below the input's folder
    path: str  # in the bucket or the repository
    size: int
    # This changes with the content. A hub's begins with `sha256:` or `git:`, and can be checked.
    version: str


class RemoteListing(NamedTuple):
    """Lists an input's files, sorted by name."""

    files: list[RemoteFile]
    is_one_file: bool
    # On a hub: the commit that was listed, and the repository's present name.
    commit: str | None = None
    root: str | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class InputSource(Protocol):
    """Lists and reads one input. It is safe to use from several threads."""

    def listing(self) -> RemoteListing:
        """Return its files. Raises InputError if it is missing, empty or closed to the team."""

    def read(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        """Yield a range of a listed file. Raises StorageError if trying again may help."""


def check_file_count(url: object, count: int) -> None:
    if count > MAX_INPUT_FILES:
        raise InputError(
            f"{url} has over {MAX_INPUT_FILES:,} files. Name a part of it, or pack them into "
            "larger ones."
        )


def without_keys(text: str, keys: Mapping[str, str]) -> str:
    """Return a library's error in one line, with no secret and no URL's query in it."""
    for value in filter(None, map(str.strip, keys.values())):
        text = text.replace(value, "***")
    words = (word.partition("?")[0] if "://" in word else word for word in text.split())
    return " ".join(words)[:400]
