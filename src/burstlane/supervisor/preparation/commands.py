"""These command lines run a workload's scripts: `run`, `setup` and the sidecars."""

import shutil

# Where the supervisor's toolkit is, and what goes before an image's own PATH and PYTHONPATH.
TOOLKIT, PATH_PREFIX, PYTHONPATH_PREFIX = "BURSTLANE_TOOLKIT", "BURSTLANE_PATH", "BURSTLANE_MODULES"
# The command for the bash to use where there is none. Only strict scripts get one.
SPARE_BASH = "BURSTLANE_BASH"

_BASH_OR_SH = (
    'command -v bash >/dev/null && exec bash -c "$0"; '
    f"""eval exec "${{{SPARE_BASH}:-sh}}" '-c "$0"'"""
)
_SET_PATHS = (
    f'export PATH="${PATH_PREFIX}$PATH:${TOOLKIT}/bin" '
    f'PYTHONPATH="${PYTHONPATH_PREFIX}${{PYTHONPATH:+$PYTHONPATH:}}${TOOLKIT}/python"'
)


def on_this_machine(script: str) -> list[str]:
    if bash := shutil.which("bash"):
        return [bash, "-c", script]
    return [shutil.which("sh") or "/bin/sh", "-c", _BASH_OR_SH, script]


def in_an_enclosure(script: str) -> list[str]:
    """Return the words for a place that has this machine's programs, but perhaps not bash."""
    return ["/bin/sh", "-c", _BASH_OR_SH, script]


def in_a_container(script: str) -> list[str]:
    """Return the words for an image, which sets its own paths and may have no bash."""
    return ["/bin/sh", "-c", f"{_SET_PATHS}; {_BASH_OR_SH}", script]


def with_a_terminal(wrapper: list[str]) -> list[str]:
    """Return a container's words for a script that has a terminal, which srun has to be told."""
    if "--overlap" not in wrapper:
        return wrapper
    position = wrapper.index("--overlap")
    return [*wrapper[:position], "--pty", *wrapper[position:]]
