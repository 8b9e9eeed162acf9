"""This module is the process that is one sandbox machine: it boots, runs the node supervisor,
and powers off.
"""

import sys
import threading
import time
from pathlib import Path

from burstlane.clouds.sandbox import commands
from burstlane.clouds.sandbox.account import VirtualMachine
from burstlane.model.wire.nodes import BootSpec
from burstlane.supervisor.node import NodeSupervisor
from burstlane.system.json_files import read_json

_TICK_S = 0.1


def run_machine(machine: VirtualMachine) -> None:
    """Live one machine's life: boot, hold the lease, and end when reclaimed or drained."""
    machine.announce()
    record = machine.record
    boot: BootSpec = read_json(machine.path / "boot.json")
    supervisor = NodeSupervisor(boot)
    booted = threading.Event()

    def reclaimed() -> bool:
        due = record["reclaim_at"] is not None and time.time() >= record["reclaim_at"]
        return due or (machine.path / "notice").exists()

    def watch() -> None:
        while not (machine.path / "end").exists():
            machine.heartbeat()
            if booted.is_set() and reclaimed():
                supervisor.on_notice(record["notice_s"])
            time.sleep(_TICK_S)

    def join_cluster() -> None:
        if commands.boot(record["commands"], boot["join"], machine.path):
            machine.power_off("lost")

    threading.Thread(target=watch, daemon=True).start()
    up_at = min(record["started_at"] + record["boot_s"], boot["lease_end"] - boot["drain_s"])
    while time.time() < up_at:
        if reclaimed() or (machine.path / "end").exists():
            return machine.power_off("reclaimed")
        time.sleep(max(min(_TICK_S, up_at - time.time()), 0))
    if (machine.path / "end").exists():
        return None
    booted.set()
    if "commands" in record:
        threading.Thread(target=join_cluster, daemon=True).start()
    reason = supervisor.run()
    # As with a real cloud's run limit, lateness in powering off is not the customer's cost.
    return machine.power_off(reason, min(time.time(), supervisor.lease_end))


if __name__ == "__main__":
    run_machine(VirtualMachine(Path(sys.argv[1])))
