"""Starts, finds and stops the gateway beside a server. It is detached, to outlive the server."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burstlane import __version__
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import BurstlaneError
from burstlane.system.detached import is_locked, try_lock
from burstlane.system.json_files import write_json

_START_WITHIN_S = 60.0
_STOP_WITHIN_S = 10.0
_MAX_LOG_BYTES = 10_000_000


def folder(home: AppFolder) -> Path:
    return home.path / "gateway"


def url(home: AppFolder) -> str | None:
    """Return the embedded gateway's URL, or None if it is not serving."""
    address = _address(home)
    return address.get("url") if address.get("serving") and _runs(home) else None


def last_port(home: AppFolder) -> int:
    """Return the port that it last used, so that its URL can survive a restart. Zero means none."""
    return int(_address(home).get("port", 0))


def ensure(home: AppFolder) -> str:
    """Start the embedded gateway unless this version's is running, and return its URL."""
    if (found := url(home)) and not _is_outdated(home):
        return found
    folder(home).mkdir(mode=0o700, exist_ok=True)
    log = home.path / "gateway.log"
    with (folder(home) / "start.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_outdated(home):  # It has outlived an upgrade, and may not know the way to a replica.
            stop(home)
        child, deadline = None, time.monotonic() + _START_WITHIN_S
        while time.monotonic() < deadline:
            if found := url(home):
                return found
            if child is None and not _runs(home):
                _record(home, {"port": last_port(home)})
                child = _spawn(home, log)
            elif child and child.poll() is not None:
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise BurstlaneError(f"The gateway did not start: {last} See {log}.")
            time.sleep(0.03)
    raise BurstlaneError(f"The gateway did not answer in {_START_WITHIN_S:g}s. See {log}.")


def stop(home: AppFolder) -> None:
    """Stop the embedded gateway and wait until it is gone. Replies get a few seconds to finish."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline, told = time.monotonic() + _STOP_WITHIN_S, False
        while _runs(home) and time.monotonic() < deadline:
            # The lock is held, so the id is still that process's.
            if not told and (pid := _address(home).get("pid")):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                told = True
            time.sleep(0.03)


@contextmanager
def claim(home: AppFolder) -> Iterator[None]:
    """Hold the lock that makes this process the only embedded gateway of its folder."""
    folder(home).mkdir(mode=0o700, exist_ok=True)
    with (folder(home) / "lock").open("w") as lock:
        deadline = time.monotonic() + 1  # Those who only look hold the lock for an instant.
        while not try_lock(lock.fileno()):
            if time.monotonic() > deadline:
                raise BurstlaneError(f"{home.path} already has a gateway.")
            time.sleep(0.02)
        _record(home, {"port": last_port(home), "pid": os.getpid()})
        yield


def announce(home: AppFolder, address: str, port: int) -> None:
    """Record that this process is serving, and where."""
    process = {"pid": os.getpid(), "version": __version__}
    _record(home, {"port": port, "url": address, "serving": True} | process)


def _is_outdated(home: AppFolder) -> bool:
    """Return whether the gateway that last began to serve is of another version than this code."""
    address = _address(home)
    return bool(address.get("serving")) and address.get("version") != __version__


def _spawn(home: AppFolder, log: Path) -> "subprocess.Popen[bytes]":
    """Start the gateway's process, with its output going to the log."""
    # It finds its server through the home, and needs none of the server's credentials.
    environment = {name: value for name, value in os.environ.items() if _is_needed(name)}
    too_long = log.exists() and log.stat().st_size > _MAX_LOG_BYTES
    with log.open("wb" if too_long else "ab") as stream:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "burstlane", "gateway", "--embedded"],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            cwd=home.path,
            env=environment | {"BURSTLANE_HOME": str(home.path)},
            start_new_session=True,
        )


def _is_needed(name: str) -> bool:
    """Return whether the gateway should inherit the environment variable of this name."""
    plain = name in ("PATH", "HOME", "TZ", "LANG", "TMPDIR", "BURSTLANE_CA_FILE")
    return plain or name.startswith(("PYTHON", "LC_", "LD_", "SSL_CERT_"))


def _runs(home: AppFolder) -> bool:
    return is_locked(folder(home) / "lock")


def _address(home: AppFolder) -> dict[str, Any]:
    try:
        return dict(json.loads((folder(home) / "address.json").read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def _record(home: AppFolder, address: dict[str, Any]) -> None:
    write_json(folder(home) / "address.json", address)
