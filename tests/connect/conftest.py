import io
from types import SimpleNamespace

import pytest

from burstlane.cli.main import main
from burstlane.clouds import connector
from burstlane.operations.config_file import read_config


class Terminal(io.StringIO):
    """The user types these answers, and `meanwhile` happens while a question is open."""

    def __init__(self, answers, meanwhile):
        super().__init__("\n".join(answers) + "\n")
        self._meanwhile = meanwhile

    def isatty(self):
        return True

    def readline(self):
        self._meanwhile()
        return super().readline()


class Laptop:
    """An empty folder in which commands are run, as a user would type them."""

    def __init__(self, folder, capsys, monkeypatch):
        self.file, self._capsys, self._monkeypatch = folder / "burstlane.yaml", capsys, monkeypatch

    def run(self, line, *, expect=0, answers=None, meanwhile=lambda: None):
        """Return all that the command printed. With no `answers` there is no terminal."""
        typed = io.StringIO() if answers is None else Terminal(answers, meanwhile)
        self._monkeypatch.setattr("sys.stdin", typed)
        code = main(line.split())
        printed = self._capsys.readouterr()
        assert code == expect, printed.err + printed.out
        return printed.err + printed.out

    def config(self):
        return read_config(self.file)


@pytest.fixture
def laptop(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(connector, "time", SimpleNamespace(sleep=lambda seconds: None))
    return Laptop(tmp_path, capsys, monkeypatch)
