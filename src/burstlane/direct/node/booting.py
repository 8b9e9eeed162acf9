"""node.sh runs this on a direct node, to enrol, prepare, take work and hold the lease."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from burstlane.bridge.booting import BootingMachine, say
from burstlane.bridge.node_firewall import NodeFirewall
from burstlane.bridge.system import run, stop_automatic_updates
from burstlane.direct import layout
from burstlane.direct.node import containers, disks, gpus, users
from burstlane.direct.node.agent import Agent
from burstlane.direct.node.bucket_relay import start_bucket_relay
from burstlane.direct.node.fetching import start_fetching
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Welcome
from burstlane.supervisor.node import NodeSupervisor


class DirectMachine(BootingMachine):
    """Takes a direct node through the steps of its boot."""

    def prepare(self, welcome: Welcome, node_firewall: NodeFirewall) -> None:
        """Secure the machine, mount its disks and run `node_setup`, and check its GPUs meanwhile.

        It begins to fetch its first work's image and inputs without waiting for that check.
        """

        def load_firewall() -> None:
            # Its user data is there too, so on every cloud and not only where it has an identity.
            node_firewall.close_metadata(welcome["cloud"], self.facts["metadata"])
            node_firewall.close_replica_ports()

        orders = welcome["direct"]
        steps = [
            stop_automatic_updates,
            lambda: _replace_host_key(orders["host_key"]),
            load_firewall,
            lambda: disks.use_local_disks(users.add_job_user(), say),
        ]
        with ThreadPoolExecutor(len(steps) + 1) as threads:
            gpu_check = threads.submit(gpus.prove, orders["gpus"])
            for done in [threads.submit(step) for step in steps]:
                done.result()
            if welcome["setup"] or gpu_check.done():  # An operator's script may need the GPUs.
                gpu_check.result()
            node_firewall.guard_home()
            address = self.reach_home(welcome) if welcome["tunnel"] else ""
            self.run_script("The pool's `node_setup`", welcome["setup"], address)
            # Not sooner, since that script may mount the cache or set Docker up.
            if "fetch" in orders:
                start_fetching(orders["fetch"])
            if orders["containers"]:
                containers.provide_docker(with_gpus=orders["gpus"] > 0)
            if pull := orders.get("pull"):
                threading.Thread(target=containers.pull_ahead, args=[pull], daemon=True).start()
            gpu_check.result()

    def open_for_work(self, welcome: Welcome, supervisor: NodeSupervisor) -> None:
        orders = welcome["direct"]
        relay = start_bucket_relay(orders["buckets"])
        Agent(relay, with_gpus=orders["gpus"] > 0).serve()
        if not orders["seal"]:  # Otherwise `seal` says so, and no work has to wait for it.
            supervisor.tell(ready=True)

    def seal(
        self, welcome: Welcome, node_firewall: NodeFirewall, supervisor: NodeSupervisor
    ) -> None:
        try:  # Later work may need it, and a sealed node reaches no package mirror.
            containers.provide_docker(with_gpus=welcome["direct"]["gpus"] > 0)
        except BurstlaneError as error:
            say(f"This node will run no images: {error}")
        node_firewall.seal()
        supervisor.tell(sealed=True, ready=True)


def _replace_host_key(private_key: str) -> None:
    """Install a new host key, as the first came in user data that the cloud shows to others."""
    unfinished = layout.HOST_KEY_FILE.with_suffix(".new")
    unfinished.touch(0o600)
    unfinished.write_text(private_key)
    unfinished.replace(layout.HOST_KEY_FILE)
    run("sh", os.fspath(layout.NODE_SCRIPT), "restart-sshd")


if __name__ == "__main__":
    DirectMachine(Path(sys.argv[1])).live()
