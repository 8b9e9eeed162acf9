"""Refuses `requirements` that no node could install, before anything is rented."""

import io
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from burstlane.model.errors import InputError
from burstlane.storage.requirements import read_requirements


def check_requirements(
    documents: Iterable[Mapping[str, Any]], folder: Path, archive: bytes | None
) -> None:
    """With an `archive` of what is sent, also check that it holds each file that they name."""
    for document in documents:
        given = document.get("requirements") or []
        entries = given if isinstance(given, list) else [given]
        # The server says what is wrong with an entry that is not text.
        found = read_requirements([entry for entry in entries if isinstance(entry, str)], folder)
        if archive is None:
            continue
        if left_out := _absent(found.texts.keys() - {found.lock_file or ""}, archive):
            raise InputError(
                f"`requirements` needs {min(left_out)}, which is not sent. Submit the folder that "
                f"holds it, and add the line `!{min(left_out)}` to .burstlaneignore."
            )


def _absent(names: set[str], archive: bytes) -> set[str]:
    if not names or not archive:
        return names
    with tarfile.open(fileobj=io.BytesIO(archive)) as sent:
        return names - set(sent.getnames())
