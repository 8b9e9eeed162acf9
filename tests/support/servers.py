"""This module runs several real servers on one PostgreSQL database."""

import fcntl
import json
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import takewhile

from burstlane.client import Client
from burstlane.clouds.sandbox.account import SandboxAccount
from burstlane.db.database import Database
from tests.support.live import Live, until
from tests.support.policy import burst, home


class Server:
    """This is one server's process."""

    def __init__(self, live, *flags, env=None):
        self.log = live.folder / f"server-{len(list(live.folder.glob('server-*.log')))}.log"
        command = [sys.executable, "-m", "burstlane", "server", "--json", *map(str, flags)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=live.folder,
                env=live.env | (env or {}),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        with self.process.stdout as stdout:
            announced = "".join(takewhile(lambda line: line != "}\n", stdout)) + "}"
        assert '"url"' in announced, self.log.read_text()
        self.url, self.token = json.loads(announced)["url"], (live.home / "token").read_text()
        self.client = Client(self.url, self.token)

    def send(self, number):
        self.process.send_signal(number)

    def leads(self):
        roles = {row["pid"]: row["role"] for row in self.client.servers()}
        return roles.get(self.process.pid) == "leader"

    def close(self):
        self.process.kill()
        self.process.wait()


class Servers(Live):
    """`client` knows them all. There is no GPU at home, so work that needs one bursts."""

    def __init__(self, folder, url):
        super().__init__(folder)
        self.url, self.servers = url, []
        self.env["BURSTLANE_DATABASE_URL"] = url
        self.configure()

    def configure(self, **config):
        config.setdefault("pools", {"home": home(gpus=0), "london": burst(idle_timeout="1s")})
        (self.folder / "burstlane.yaml").write_text(json.dumps(config))

    def add(self, *flags, **options):
        server = Server(self, *flags, **options)
        self.servers.append(server)
        self.client = Client(",".join(peer.url for peer in self.servers), server.token)
        return server

    @contextmanager
    def in_mid_launch(self, submit):
        """The cloud has made the first machine, and the leader waits for its answer."""
        with closing(Database(self.url)) as database:
            machine = SandboxAccount(self.home).machine(f"london-1-{database.installation[:4]}")
        machine.path.mkdir(parents=True)
        with (machine.path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            submit()
            until((machine.path / "record.json").exists)
            yield machine.path.name

    def close(self):
        for server in self.servers:
            server.send(signal.SIGCONT)
            server.close()
        super().close()
        for server in self.servers:
            assert "Traceback" not in server.log.read_text(), server.log.read_text()
