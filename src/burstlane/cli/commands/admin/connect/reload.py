"""This module writes a changed config, and brings a running server into step with it."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import psutil

from burstlane.cli import embedded
from burstlane.cli.commands.admin.connect.config_text import ConfigText
from burstlane.cli.output import note
from burstlane.client import Client
from burstlane.db.database import Database
from burstlane.db.location import locate
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import BurstlaneError
from burstlane.operations.config_file import read_config
from burstlane.storage.text_files import read_text


def apply_config(home: AppFolder, file: Path, text: ConfigText) -> None:
    """Write the file and have the server load it. If either refuses, the file stays as it was."""
    before = file.read_bytes() if file.exists() else None
    # A question may have been open for long, and a cloud takes minutes to create things.
    if before is not None and read_text(file) != text.as_read:
        raise BurstlaneError(f"{file} was edited meanwhile, and is left as it is. Run this again.")
    _replace(file, text.text.encode())
    try:
        read_config(file)
        if embedded.is_up(home):
            with Client(home=home.path) as client:
                client.reload(file)
    except BaseException:
        file.unlink() if before is None else _replace(file, before)
        raise
    # A command in any other folder will then start the server with this file.
    home.config_pointer.write_text(str(file))
    if os.environ.get("BURSTLANE_URL"):
        note(f"The server at BURSTLANE_URL is not changed. Give it {file.name}, and reload it.")


def installation_of(home: AppFolder) -> str:
    """Return the id that this installation tags things with, or one that nothing has."""
    location = locate(home)
    if not isinstance(location, str) and not home.database.exists():
        return "none-yet"
    with closing(Database(location)) as database:
        return database.installation


def share_credentials(home: AppFolder, prefixes: tuple[str, ...]) -> None:
    """Restart the embedded server if it began before this shell's credentials were set."""
    ours = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    if not ours or not embedded.is_up(home):
        return
    with Client(home=home.path) as client:
        about = client.server()
    try:
        server = psutil.Process(about["pid"])
        variables, is_embedded = server.environ(), server.cmdline()[1:3] == ["-P", "-m"]
    except psutil.Error:
        variables, is_embedded = {}, False
    if not (lacking := [name for name in sorted(ours) if variables.get(name) != ours[name]]):
        return
    if not is_embedded:
        note(f"warning: the server may lack this shell's {', '.join(lacking)}. Restart it so.")
        return
    note(f"Restarting the server, which lacks this shell's {', '.join(lacking)}. Work goes on.")
    embedded.stop(home, cancel=False)
    for name, value in variables.items():
        if not name.startswith(prefixes):  # It may have had another cloud's, or a store's.
            os.environ.setdefault(name, value)
    embedded.start(home, Path(about["config_file"]) if about["config_file"] else None)


def _replace(file: Path, content: bytes) -> None:
    """Swap the whole file at once, through a link if it is one, and keep its mode."""
    target = file.resolve()
    new = target.with_name(f".{target.name}.new")
    new.touch()
    if target.exists():
        shutil.copymode(target, new)
    new.write_bytes(content)
    new.replace(target)
