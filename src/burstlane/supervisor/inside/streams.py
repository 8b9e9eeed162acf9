"""A script's standard streams lead to the log, to pipes, or to a terminal."""

import fcntl
import signal
import subprocess
import termios
from typing import Any, NamedTuple

# A process inherits a signal that is ignored, and a supervisor may have been started so.
_FROM_A_PERSON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTSTP", "SIGTTIN", "SIGTTOU")


class Streams(NamedTuple):
    """These are the descriptors that a script is started with."""

    stdin: int
    stdout: int
    stderr: int
    is_terminal: bool = False

    @classmethod
    def to_log(cls, pipe: int) -> "Streams":
        return cls(subprocess.DEVNULL, pipe, pipe)

    def popen_options(self) -> dict[str, Any]:
        """Return Popen's arguments for a process with these streams, in a session of its own."""
        streams = {"stdin": self.stdin, "stdout": self.stdout, "stderr": self.stderr}
        attend = None if self.stdin == subprocess.DEVNULL else self._attend
        return {**streams, "start_new_session": True, "preexec_fn": attend}

    def _attend(self) -> None:
        """In the new process, let a person's keys and hang-up reach it."""
        for name in _FROM_A_PERSON:
            signal.signal(signal.Signals[name], signal.SIG_DFL)
        if self.is_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
