"""This module holds the sandbox cloud's own records, kept apart from the books so that each
checks the other.
"""

import signal
import time
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from burstlane.clouds.sandbox import commands
from burstlane.model.errors import InputError, NotFoundError, near_miss
from burstlane.model.money import charge, decimal_string
from burstlane.supervisor import processes, workspace
from burstlane.supervisor.folders import NodeFolder, ProcessFolder
from burstlane.system.json_files import read_json, write_json

if TYPE_CHECKING:  # Each machine imports this, and the config's models take long to load.
    from burstlane.model.events import NodeEnd

REHEARSAL = "The sandbox is a rehearsal: its nodes are local processes, and it costs nothing."


class Record(TypedDict):
    """The sandbox writes this down about a machine when it launches it."""

    id: str
    pool: str
    offer: str
    type: str
    market: str
    price: int
    prices: NotRequired[list[tuple[float, int]]]  # in its place, with those still to come
    disk_price: NotRequired[int]
    currency: str
    tags: dict[str, str]
    started_at: float
    boot_s: float
    notice_s: float
    reclaim_at: float | None
    attempts_dir: str | None
    commands: NotRequired[commands.MachineCommands]


def prices_until(record: Record, end: float) -> list[tuple[float, int]]:
    first, *later = record.get("prices") or [(record["started_at"], record["price"])]
    return [
        (since, price) for since, price in (first, *(change for change in later if change[0] < end))
    ]


def _cost(record: Record, end: float) -> int:
    periods = pairwise([*prices_until(record, end), (end, 0)])
    rental = sum(charge(price, until - since) for (since, price), (until, _) in periods)
    return rental + charge(record.get("disk_price", 0), end - record["started_at"])


class VirtualMachine(ProcessFolder):
    """This is one sandbox machine: a folder of records, and a process."""

    @property
    def record(self) -> Record:
        record: Record = read_json(self.path / "record.json")
        return record

    def end(self) -> "tuple[float, NodeEnd] | None":
        """Return when and why it ended, if it has. A process that is found dead counts as a power
        cut.
        """
        if not (self.path / "end").exists() and self.spawned and not self.alive:
            self.power_off("lost", (self.path / "spawned").stat().st_mtime)
        end = read_json(self.path / "end")
        return (end[0], end[1]) if end else None

    def heartbeat(self) -> None:
        (self.path / "spawned").touch()

    def power_off(self, reason: "NodeEnd", at: float | None = None) -> None:
        """Stop the billing, and kill everything on the machine with no warning."""
        record = self.record
        if not (self.path / "end").exists():
            at = max(at or time.time(), record["started_at"])
            if "commands" in record:
                # A boot command that stays in the foreground dies of this, which is no loss.
                write_json(self.path / "ending", reason, replace=False)
                commands.kill(record["commands"], self.path)
                reason = read_json(self.path / "ending")
            elif record["attempts_dir"]:
                node = NodeFolder(Path(record["attempts_dir"]))
                node.drain("lost" if reason == "released" else reason, 0, signal.SIGKILL)
                processes.kill_all(node.path)
                workspace.sweep()  # A machine's disk goes with it.
            write_json(self.path / "end", [at, reason], replace=False)
        self.send(signal.SIGKILL)


class SandboxAccount:
    """This holds all the sandbox machines that were ever launched from one home folder."""

    def __init__(self, home: Path) -> None:
        self.root = home / "sandbox"

    def machine(self, name: str) -> VirtualMachine:
        return VirtualMachine(self.root / "machines" / name)

    def machines(self) -> list[VirtualMachine]:
        return [
            VirtualMachine(file.parent) for file in sorted(self.root.glob("machines/*/record.json"))
        ]

    def reclaim(self, name: str) -> float:
        """Give a spot machine its notice, and return how many seconds it has."""
        running = {
            machine.path.name: machine for machine in self.machines() if machine.end() is None
        }
        if name not in running:
            raise NotFoundError(f"No sandbox node {name!r} is running. {near_miss(name, running)}")
        record = running[name].record
        if record["market"] != "spot":
            raise InputError(f"{name} is an on-demand node. Only spot nodes are reclaimed.")
        (running[name].path / "notice").touch()
        return record["notice_s"]

    def bill(self) -> dict[str, Any]:
        """Return what each machine has cost so far, and the total."""
        vms, total, currency = [], 0, None
        for machine in self.machines():
            record, end = machine.record, machine.end()
            until = end[0] if end else time.time()
            seconds = until - record["started_at"]
            cost, currency = _cost(record, until), record["currency"]
            total += cost
            vms.append(
                {
                    **{key: record[key] for key in ("id", "pool", "type", "market", "tags")},
                    "running": end is None,
                    "end_reason": end[1] if end else None,
                    "seconds": seconds,
                    "cost": decimal_string(cost),
                }
            )
        return {"total": decimal_string(total), "currency": currency, "vms": vms, "note": REHEARSAL}
