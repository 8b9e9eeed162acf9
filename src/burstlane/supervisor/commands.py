"""The command lines that run a workload's scripts: `run`, `setup` and the sidecars."""

import shutil

_SHELL = shutil.which("bash") or shutil.which("sh") or "/bin/sh"
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"'


def on_this_machine(script: str) -> list[str]:
    return [_SHELL, "-c", script]


def in_an_enclosure(script: str) -> list[str]:
    """Return the words for a place that has this machine's programs, but perhaps not bash."""
    return ["/bin/sh", "-c", _BASH_OR_SH, script]


def in_a_container(script: str) -> list[str]:
    """Return the words for an image, which sets its own PATH and may have no bash."""
    return ["/bin/sh", "-c", f'PATH="$BURSTLANE_PATH$PATH"; {_BASH_OR_SH}', script]
