"""This module runs a real PostgreSQL, and has fixtures that run one test on both databases."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.live import until
from tests.support.parts import missing

PASSWORD = "correct-horse"


def _programs():
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = debians[-1] if debians else shutil.which("initdb")
    return Path(found).resolve().parent if found else missing("PostgreSQL")


class Postgres:
    """It listens on a socket in its own folder alone, and asks for a password."""

    def __init__(self):
        self._programs, self._numbers = _programs(), itertools.count()
        self.folder = Path(tempfile.mkdtemp(prefix="burstlane-postgres-"))
        self.url = f"postgresql://tester:{PASSWORD}@/postgres?host={self.folder}"
        # PostgreSQL refuses to run as root.
        self._as = {"user": "nobody", "cwd": self.folder} if os.geteuid() == 0 else {}
        if self._as:
            shutil.chown(self.folder, "nobody")
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = ["--no-sync", "--username=tester", "--auth=scram-sha-256", "--encoding=UTF8"]
        options += ["--no-locale", f"--pwfile={self.folder}/password", self.folder / "data"]
        command = [self._programs / "initdb", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as)

    def start(self, *, durable=False):
        options = ["-D", self.folder / "data", "-k", self.folder, "-c", "listen_addresses="]
        options += [] if durable else ["-c", "fsync=off", "-c", "autovacuum=off"]
        with (self.folder / "log").open("a") as log:
            command = [self._programs / "postgres", *options]
            self._process = subprocess.Popen(command, stderr=log, **self._as)
        ready = [self._programs / "pg_isready", "--quiet", "--host", self.folder]
        until(lambda: subprocess.run(ready).returncode == 0)

    def stop(self, how=signal.SIGINT):
        self._process.send_signal(how)
        self._process.wait()

    def sql(self, url, statement):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        """Make a schema of its own, which is as good and far quicker to make and remove."""
        name = f"test_{next(self._numbers)}"
        self.sql(self.url, f"CREATE SCHEMA {name}")
        return f"{self.url}&options=-csearch_path%3D{name}"

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    server.start()
    yield server
    server.close()


@pytest.fixture
def postgres_url(postgres):
    """Provide an empty database."""
    yield postgres.new_database()
    others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
    postgres.sql(
        postgres.url,
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}",
    )


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def location(request, tmp_path, monkeypatch):
    """Provide an empty database of each kind. Whatever the test opens in a home uses it too."""
    if request.param == "sqlite":
        return tmp_path / "burstlane.db"
    url = request.getfixturevalue("postgres_url")
    monkeypatch.setenv("BURSTLANE_DATABASE_URL", url)
    return url
