"""This module gets ready what a new node will download from the server."""

from pathlib import Path

from burstlane.bridge.archive import supervisor_archive, uv_archive
from burstlane.bridge.kit import runs_our_python


def pack_ahead(cache: Path) -> None:
    """Build the archives while a machine boots, so that it is not paid to wait for them."""
    if runs_our_python("x86_64"):
        supervisor_archive(cache)
        uv_archive(cache)
