"""This module packs and sends the environments that a workload file names, once for each change."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from burstlane.client._transport import own_home
from burstlane.storage.software import environments

# This digest stands for an unsent environment, so the server checks the file before any packing.
_UNSENT = "0" * 64


class Environments:
    """This finds a file's environments, and remembers the digest that each was last sent as."""

    def __init__(self, documents: Iterable[Mapping[str, Any]], folder: Path) -> None:
        given = (document.get("environment") for document in documents)
        named = {name for name in given if isinstance(name, str)}
        self._prefixes = {name: (folder / Path(name).expanduser()).resolve() for name in named}
        self.prefixes = sorted(self._prefixes.values())
        cache = Path(own_home().path, "environments")
        self._notes = {
            name: cache / environments.fingerprint(prefix)
            for name, prefix in self._prefixes.items()
        }

    def last_sent(self) -> dict[str, str]:
        """Return each environment's digest, or a placeholder if it has changed or is new."""
        return {
            name: (note.exists() and note.read_text()) or _UNSENT
            for name, note in self._notes.items()
        }

    def send(self, upload: Callable[[bytes], str]) -> dict[str, str]:
        """Pack and upload every environment, and return their digests."""
        digests = {
            name: environments.pack(prefix, upload) for name, prefix in self._prefixes.items()
        }
        for name, note in self._notes.items():
            with suppress(OSError):  # Without the note it is only packed again.
                note.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
                note.parent.mkdir(exist_ok=True)
                note.write_text(digests[name])
        return digests
