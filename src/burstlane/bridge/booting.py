"""node.sh runs this on a rented machine, to enrol, reach home, join a cluster and hold the lease.

It exits with 0 when the machine is to be destroyed. Run again after a crash, it goes on.
"""

import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from burstlane.bridge import wireguard
from burstlane.bridge.mounts import mount_all
from burstlane.bridge.neighbours import Neighbours, own_endpoint
from burstlane.bridge.node_firewall import NodeFirewall
from burstlane.bridge.system import install, power_button_ignored
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Contact, Welcome
from burstlane.supervisor.network.calls import call, request
from burstlane.supervisor.node import NodeSupervisor
from burstlane.system.addresses import address_towards
from burstlane.system.json_files import read_json, write_json

_HOSTS = Path("/etc/hosts")
_HOME_WITHIN_S = 120
# The end of a drain is for deleting the machine, which is paid for until it is gone.
_DELETION_SHARE = 0.2


def say(message: str) -> None:
    print(time.strftime("%FT%TZ", time.gmtime()), message, flush=True)


class BootingMachine:
    """This is a rented machine's life after `node.sh` has fetched the supervisor.

    `folder` is in memory, and only root can read it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.facts = folder, read_json(folder / "facts.json")
        self._key_file = folder / "wireguard.key"
        self._seal_wanted = threading.Event()
        self._neighbours: Neighbours | None = None

    def live(self) -> None:
        """Enrol, set the machine up, and hold its lease. Return when it is to be destroyed."""
        try:
            welcome: Welcome = read_json(self._folder / "welcome.json") or self._enrol()
        except BurstlaneError as error:
            say(f"Could not enrol: {error}")
            call(self._first_contact(), self._path("enrol"), {"failure": str(error)[:2000]})
            return
        boot = welcome["boot"]
        kept = read_json(self._folder / "lease.json") or {}
        boot["lease_end"] = max(boot["lease_end"], kept.get("lease_end", 0))
        boot["drain_s"] = kept.get("drain_s", boot["drain_s"])
        self._note({"lease_end": boot["lease_end"], "drain_s": boot["drain_s"]})
        supervisor = NodeSupervisor(boot, self._note, _DELETION_SHARE)
        if tunnel := welcome["tunnel"]:
            self._neighbours = Neighbours(
                tunnel["endpoint_key"], lambda words: supervisor.tell(warning=words)
            )
        shutdown_s = self.facts.get("preemption_s")
        supervisor.watch(welcome["cloud"], self.facts["metadata"], say, shutdown_s)
        threading.Thread(target=self._set_up, args=(welcome, supervisor), daemon=True).start()
        # Some clouds press the power button with their notice. systemd would then signal every
        # process and take the network down within seconds, though half a minute is left.
        with power_button_ignored() if shutdown_s else nullcontext():
            say(f"Drained: {supervisor.run()}")

    def _enrol(self) -> Welcome:
        """Exchange the boot token for the welcome, and keep that for a restart."""
        # With the claim, this machine alone may ask again for a reply that was lost.
        write_json(self._folder / "claim.json", secrets.token_hex(32), replace=False)
        body = {"claim": read_json(self._folder / "claim.json")}
        if self.facts["via"]:
            install("ip", "wg", "nft")
            body["public_key"] = wireguard.own_key(self._key_file)
        # node.sh ends this wait, when the token expires.
        while (welcome := request(self._first_contact(), self._path("enrol"), body)) is None:
            time.sleep(1)
        write_json(self._folder / "welcome.json", welcome)
        say("Enrolled.")
        found: Welcome = welcome
        return found

    def _note(self, reply: Mapping[str, Any]) -> None:
        lease = {name: reply[name] for name in ("lease_end", "drain_s")}
        if lease != read_json(self._folder / "lease.json"):
            write_json(self._folder / "lease.json", lease)
            (unfinished := self._folder / ".deadline").write_text(f"{int(lease['lease_end'])}\n")
            unfinished.replace(self._folder / "deadline")
        if reply.get("seal"):
            self._seal_wanted.set()
        if self._neighbours:
            self._neighbours.update(reply.get("neighbours", ()))

    def prepare(self, welcome: Welcome, node_firewall: NodeFirewall) -> None:
        """Do what is done once in the machine's life, before it can take work."""
        node_firewall.guard_home()
        if welcome["cloud"]["hides_identity"]:
            node_firewall.close_metadata(welcome["cloud"], self.facts["metadata"])
        address = self.reach_home(welcome)
        if welcome["tunnel"]:
            # Before joining, so that its neighbours know the way to it before any pod runs here.
            status = {"endpoint": own_endpoint()}
            while call(welcome["boot"]["contact"], self._path("sync"), status) is None:
                time.sleep(1)
        mount_all(welcome.get("nfs", ()))
        self.run_script("`bridge.setup`", welcome["setup"], address)
        self.run_script("Joining the cluster", welcome["boot"]["join"], address)

    def open_for_work(self, welcome: Welcome, supervisor: NodeSupervisor) -> None:
        """Start taking work. On a node that has joined a cluster, the cluster's own daemon does
        that.
        """

    def seal(
        self, welcome: Welcome, node_firewall: NodeFirewall, supervisor: NodeSupervisor
    ) -> None:
        node_firewall.seal()
        supervisor.tell(sealed=True)

    def _set_up(self, welcome: Welcome, supervisor: NodeSupervisor) -> None:
        """Prepare the machine, and later seal it. A failure is reported, and ends the node.

        This runs beside the lease, since installing a driver may take longer than the first lease.
        """
        node_firewall, joined = NodeFirewall(welcome["reach"], say), self._folder / "joined"
        try:
            if not joined.exists():
                self.prepare(welcome, node_firewall)
                joined.touch()
                say("Joined.")
            self.open_for_work(welcome, supervisor)
            # Not before: no work has come yet, and joining may need packages and images.
            self._seal_wanted.wait()
            self.seal(welcome, node_firewall, supervisor)
            say("Sealed.")
        except (BurstlaneError, OSError, ValueError) as error:
            say(f"Failed: {error}")
            report = {"failure": str(error)[:2000]}
            contact = welcome["boot"]["contact"]
            around: Contact = self._first_contact() | {"token": contact["token"]}
            if call(contact, self._path("sync"), report) is None:
                call(around, self._path("sync"), report)
            supervisor.give_up()

    def reach_home(self, welcome: Welcome) -> str:
        """Bring up the way home, and return the address by which home knows this node."""
        reach, tunnel = welcome["reach"], welcome["tunnel"]
        names = dict(reach["names"])
        if tunnel:
            length = tunnel["network"].partition("/")[2]
            address = f"{tunnel['address']}/{length}"
            wireguard.bring_up(self._key_file, address, tunnel["mtu"], provide=install)
            wireguard.connect(
                tunnel, [*reach["home"], *(opening["host"] for opening in reach["at_home"])]
            )
            names |= dict.fromkeys((self.facts["node"], socket.gethostname()), tunnel["address"])
        # First, since the first line with a name is the one that counts.
        lines = "".join(f"{address} {name}\n" for name, address in names.items())
        _HOSTS.write_text(lines + _HOSTS.read_text())
        contact, deadline = welcome["boot"]["contact"], time.monotonic() + _HOME_WITHIN_S
        while call(contact, self._path("sync"), {}) is None:
            if time.monotonic() > deadline:
                raise BurstlaneError(_why_home_is_silent(welcome))
            time.sleep(0.5)
        return (
            tunnel["address"]
            if tunnel
            else address_towards(urlsplit(contact["url"]).hostname or "")
        )

    def run_script(self, what: str, script: str, address: str) -> None:
        """Run an operator's script. Its output goes to a file, since a daemon would hold a pipe
        open.
        """
        if not script:
            return
        file, log = self._folder / "script.sh", self._folder / "script.log"
        file.write_text(script)
        env = {"HOME": "/root", **os.environ, "BURSTLANE_NODE_ADDRESS": address}
        env["BURSTLANE_NODE"] = self.facts["node"]
        shell = script.partition("\n")[0][2:].split() if script[:2] == "#!" else ["/bin/sh", "-e"]
        log.unlink(missing_ok=True)
        with log.open("wb") as output:
            words = [*shell, str(file)]
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd="/"
            )
        said = log.read_bytes()[-20_000:].decode(errors="replace")
        print(said, end="", flush=True)
        if done.returncode:
            last = " ".join(said.split())[-400:]
            raise BurstlaneError(f"{what} ended with code {done.returncode}: {last}")

    def _first_contact(self) -> Contact:
        facts = self.facts
        url, *others = facts["servers"].split()
        contact = Contact(url=url, others=others, token=facts["token"], address_file=None)
        contact["via"] = facts["via"]
        if ca := (self._folder / "ca.pem").read_text():
            contact["ca"] = ca
        return contact

    def _path(self, what: str) -> str:
        return f"/v1/nodes/{self.facts['node']}/{what}"


def _why_home_is_silent(welcome: Welcome) -> str:
    url, tunnel = welcome["boot"]["contact"]["url"], welcome["tunnel"]
    if tunnel is None:
        return f"{url} stopped answering. Check that it is in the bridge's list."
    if not any(wireguard.handshakes().values()):
        return f"WireGuard got no answer from {tunnel['endpoint']}. Open that port for UDP too."
    return (
        f"The tunnel is up, but {url} does not answer through it. "
        f"At home, route {tunnel['network']} to the machine that runs `burstlane bridge`."
    )


if __name__ == "__main__":
    BootingMachine(Path(sys.argv[1])).live()
