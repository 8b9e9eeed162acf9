"""`connect` and `disconnect` talk to the user through these functions.

All of it goes to standard error, so that the output of `--json` parses.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from burstlane.cli import embedded
from burstlane.cli.commands.admin.connect.config_text import ConfigText
from burstlane.cli.commands.admin.init import local_config
from burstlane.cli.output import note, plain
from burstlane.clouds.cloud import Finding
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError
from burstlane.storage.text_files import read_text


def open_config(home: AppFolder, named: str | None) -> tuple[Path, ConfigText]:
    """Return the config that the server would use, or a first one that is yet to be written."""
    file = embedded.config_file(home, named) or Path(embedded.CONFIG_NAME).absolute()
    if not file.parent.is_dir():
        raise InputError(f"There is no folder {file.parent}. Check the path.")
    return file, ConfigText(read_text(file) if file.exists() else local_config(), str(file))


def agrees(question: str, flag: str) -> bool:
    """Ask a yes-or-no question. Without a terminal, raise an error that says to add `flag`."""
    if not sys.stdin.isatty():
        raise InputError(f"Nothing was changed, as there is no terminal to ask on. Add {flag}.")
    note(f"{question} [y/N]")
    with suppress(EOFError):
        return input().strip().lower() in ("y", "yes")
    return False


def show_problems(findings: Iterable[Finding]) -> bool:
    """Print each finding that is not `ok`, and return whether any is a failure."""
    problems = [found for found in findings if found.level != "ok"]
    for found in problems:
        note(plain(f"{'error' if found.level == 'failure' else 'warning'}: {found.detail}"))
        note(plain(f"  Fix: {found.fix}"))
    return any(found.level == "failure" for found in problems)
