"""This module makes a real small file system, which only an installation's own processes see."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from burstlane.client import Client
from tests.support.live import Live
from tests.support.parts import missing

_HOLD = 'mount -t tmpfs -o size=16m,mode=700 small "$0" && echo mounted && exec cat'


class OnSmallDisk(Live):
    """`disk` is a tmpfs in a mount namespace, in which every command runs."""

    def __init__(self, folder, name):
        super().__init__(folder)
        self.disk = folder / name
        self.disk.mkdir()
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            missing("util-linux")
        self._holder = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", _HOLD, self.disk],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            missing("the right to make a user namespace")

    def inside(self, path):
        """Return the path by which a process outside the namespace reaches one inside it."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def command(self, *words, expect=0):
        enter = ["nsenter", f"--target={self._holder.pid}", "--user", "--mount"]
        enter += ["--preserve-credentials", f"--wd={self.folder}"]
        command = [*enter, sys.executable, "-m", "burstlane", *map(str, words)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done

    def up(self, **config):
        super().up(**config)
        self.client = Client(self.json("up")["url"], self.inside(self.home / "token").read_text())
        return self

    def fill(self, leaving=0):
        """Fill the disk, and link to each file so that deleting one frees no space."""
        files = [path for path in self.inside(self.disk).rglob("*") if path.is_file()]
        (ballast := self.inside(self.disk / "ballast")).mkdir()
        for number, each in enumerate(files):
            with suppress(FileNotFoundError):
                (ballast / str(number)).hardlink_to(each)
        with (ballast / "zeros").open("wb", buffering=0) as file:
            with suppress(OSError):
                while file.write(bytes(2**20)):
                    pass
            file.truncate(file.tell() - leaving)

    def free_bytes(self):
        return shutil.disk_usage(self.inside(self.disk)).free

    def make_room(self):
        shutil.rmtree(self.inside(self.disk / "ballast"), ignore_errors=True)

    def close(self):
        try:
            self.make_room()
            super().close()
            assert "Traceback" not in (log := self.inside(self.home / "server.log").read_text()), (
                log
            )
        finally:
            self._holder.communicate()
