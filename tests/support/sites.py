"""This module puts home, the bridge's host and a cloud each in a network namespace."""

import json
import sys
import threading
from contextlib import suppress

from tests.support import aws
from tests.support.live import Live, until
from tests.support.machines import METADATA_URL, OUTSIDE, Box, Machine, Network
from tests.support.metadata import aws_service
from tests.support.policy import HOUR
from tests.support.s3 import BUCKET, s3_environment

HOME, ENDPOINT, LISTED, UNLISTED = "10.200.0.1", "198.51.100.1", "203.0.113.1", "203.0.113.2"
TUNNEL = "10.251.0.0/16"
# wireguard-go keeps its socket in /run.
_OWN_RUN = 'mount -t tmpfs tmpfs /run && exec "$@"'


def bridge_host(cleanup, home):
    host = cleanup(Network.new())
    home.cable(host, "to-bridge", "10.201.0.1/30", "to-home", "10.201.0.2/30")
    home.ip(f"route add {TUNNEL} via 10.201.0.2 src {HOME}")
    host.ip(
        "route add 10.200.0.0/24 via 10.201.0.1",
        "link add cloud up type bridge",
        f"address add {ENDPOINT}/24 dev cloud",
        *(f"address add {address}/32 dev lo" for address in (LISTED, UNLISTED)),
    )
    return host


def plug_in(host, network, number):
    host.cable(network, f"vm{number}", None, "eth0", f"198.51.100.{number}/24")
    host.ip(f"link set vm{number} master cloud")
    network.ip(f"route add 203.0.113.0/24 via {ENDPOINT}")


class Site:
    """Make it on a thread that is in `home`. Its server rents from moto, and stores in real S3."""

    def __init__(self, cleanup, home, folder, s3_port):
        self._cleanup, self.home, self.folder = cleanup, home, folder
        self.host = bridge_host(cleanup, home)
        self.aws = cleanup.enter(aws.harness(folder / "aws"))
        self.machines, self.notices = {}, {}
        self.live = Live(folder)
        port = home.forward(HOME, 0, OUTSIDE, s3_port)
        self.store_env = s3_environment(s3_port) | {"AWS_ENDPOINT_URL": f"http://{HOME}:{port}"}
        self.store = f"s3://{BUCKET}/{folder.name}-{port}"
        self.live.env |= self.aws.env | self.store_env
        self.internet_port = self.host.listen("0.0.0.0").getsockname()[1]
        self.bridge = None

    def up(self, home_pool, bridge, *, signed=False, london=(), **config):
        changes, london = dict(london), self.aws.pool_keys()
        london |= {"joins": "home", "max_gpus": 2, "boot_time": 1}
        london |= {"metadata_url": METADATA_URL, "idle_timeout": 1, "lease": HOUR}
        bridge = {"endpoint": ENDPOINT, "home": "10.200.0.0/24"} | bridge
        bridge["internet"] = f"{LISTED}:{self.internet_port}"
        server = {"store": self.store, "country": "GB"}
        server |= {} if signed else {"store_env": self.store_env}
        config |= self.aws.top_keys() | {"bridge": bridge, "server": server}
        config["pools"] = {"home": home_pool, "london": london | changes}
        (self.folder / "burstlane.yaml").write_text(json.dumps(config))
        self._cleanup.callback(self._stop_server)
        self.url = self.live.json("up", "--host", HOME, "--tls-auto")["url"]
        self.ca = json.loads((self.live.home / "server.json").read_text())["ca"]
        (self.folder / "ca.pem").write_text(self.ca)
        token = self.live.json("token", "create", "gateway-host", "--for", "bridge")["token"]
        env = {"BURSTLANE_URL": self.url, "BURSTLANE_TOKEN": token}
        env |= {"BURSTLANE_CA_FILE": str(self.folder / "ca.pem")}
        env["BURSTLANE_HOME"] = str(self.folder / "bridge")
        command = ("sh", "-c", _OWN_RUN, "sh", sys.executable, "-m", "burstlane", "bridge")
        self.bridge = self._cleanup(Box(self.host, self.folder / "bridge.log", *command, env=env))
        self.wait(lambda: "Nodes let in" in self.bridge.output())
        return self.live

    def next_machine(self, image=""):
        """Return a machine for the next launch on moto, not yet booted, with the script that was
        sent.
        """
        (name,) = self.wait(lambda: set(self.aws.nodes()) - set(self.machines))
        machine = self._cleanup(Machine(self.folder / name, self.aws.user_data(name), image))
        machine.name, self.machines[name], self.notices[name] = name, machine, threading.Event()
        plug_in(self.host, machine.network, 9 + len(self.machines))
        url, _ = self._cleanup.enter(aws_service(0, self.notices[name].is_set))
        machine.serve_metadata(url, self.home)
        return machine

    def peers(self):
        return self.bridge.run("wg show burstlane0 peers").split()

    def wait(self, condition, timeout=120):
        def checked():
            assert self.bridge.running, self.bridge.output()
            return condition()

        try:
            return until(checked, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.story()}") from None

    def story(self):
        logs = {name: machine.log() for name, machine in self.machines.items()}
        logs |= {"bridge": self.bridge.output()}
        logs["server"] = (self.live.home / "server.log").read_text()
        with suppress(Exception):
            logs["workloads"] = json.dumps(self.live.json("ps", "--all"))
        return "\n".join(f"--- {name}\n{text[-3000:]}" for name, text in logs.items())

    def _stop_server(self):
        """Stop it without `--cancel`, which would wait for machines that are gone already."""
        self.live.command("down", expect=None)
        log = self.live.home / "server.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()
