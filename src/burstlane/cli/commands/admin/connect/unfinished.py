"""This module keeps a note of each pool that has something in a cloud but is not in the config.

The note is written before anything is created or removed, so that a run that stops can be repeated.
"""

import json
from pathlib import Path

from burstlane.clouds.connector import Keys
from burstlane.model.app_folder import AppFolder
from burstlane.system.json_files import write_json


class UnfinishedPools:
    """This reads and writes the notes, which hold each pool's keys."""

    def __init__(self, home: AppFolder) -> None:
        self._home = home

    def all(self) -> dict[str, Keys]:
        files = sorted(self._home.connections.glob("*.json"))
        return {file.stem: json.loads(file.read_text()) for file in files}

    def remember(self, name: str, keys: Keys) -> None:
        self._home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._home.connections.mkdir(exist_ok=True)
        write_json(self._file(name), keys)

    def forget(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return self._home.connections / f"{name}.json"
