"""This module names the files in `$BURSTLANE_HOME`."""

from pathlib import Path


class AppFolder:
    """burstlane keeps its own files on a machine in this folder, `~/.burstlane` by default."""

    def __init__(self, named: str | None) -> None:
        self.path = Path(named or "~/.burstlane").expanduser().resolve()
        self.database = self.path / "burstlane.db"
        self.store = self.path / "store"
        self.secrets = self.path / "secrets"
        # The pools that `connect` has made something for, and that are in no config.
        self.connections = self.path / "connections"
        self.boot_logs = self.path / "boot-logs"
        self.token = self.path / "token"
        # The embedded server: its URL and process id, the config that it last used, and its log.
        self.address = self.path / "server.json"
        self.config_pointer = self.path / "config-path"
        self.lock = self.path / "server.lock"
        self.log = self.path / "server.log"
