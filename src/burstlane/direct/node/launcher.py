"""The launcher starts supervisors on the node itself, as the job user."""

import json
import os
import resource
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from burstlane.direct import layout
from burstlane.direct.node import users

_PATH = "/usr/local/cuda/bin:/usr/local/bin:/usr/bin:/bin"
_START_WITHIN_S = 15


@contextmanager
def in_memory_file(value: object) -> Iterator[int]:
    """Yield a descriptor from which the value can be read as JSON. Secrets touch no disk so."""
    with os.fdopen(os.memfd_create("burstlane"), "w+") as file:
        json.dump(value, file)
        file.seek(0)
        yield file.fileno()


class MemberLauncher:
    """Keeps a process that has loaded the supervisor's code, and has it fork for each member."""

    def __init__(self) -> None:
        # Data loaders open many files, and NCCL locks memory. Children inherit these.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
        self._start_parent()

    def launch(self, variables: Mapping[str, str], folder: Path, lock: int, errors: int) -> None:
        if self._parent.poll() is not None:  # A job may kill it, as it is the same user's.
            self._channel.close()
            self._start_parent()
        with in_memory_file({"folder": str(folder), "variables": variables}) as orders:
            socket.send_fds(self._channel, [b"."], [orders, lock, errors])

    def _start_parent(self) -> None:
        """Start the process that forks, as the job user, with a socket to send it members."""
        user = users.job_user()
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_START_WITHIN_S)
        python = f"{layout.PROGRAMS}/python -m burstlane.direct.node.member {theirs.fileno()}"
        with theirs:
            # A login shell, since GPU images set CUDA's paths in /etc/profile.d.
            self._parent = subprocess.Popen(
                ["bash", "--login", "-c", f"exec {python}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": _PATH, "LANG": "C.UTF-8"} | users.login_variables(user),
                user=user.pw_uid,
                group=user.pw_gid,
                extra_groups=users.device_groups(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
