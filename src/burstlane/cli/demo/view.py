"""This module draws the demo in the terminal."""

import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from burstlane.cli.commands.work.workloads import where
from burstlane.cli.output import plain
from burstlane.client import Client
from burstlane.model.api.workloads import NodeView, WorkloadView
from burstlane.model.money import format_money

_SHOWN = {
    "decide": "cyan",
    "rent": "yellow",
    "allocate": "",
    "drain": "bold red",
    "warn": "magenta",
    "return": "yellow",
    "end": "green",
}
_STATES = {"queued": "dim", "starting": "yellow", "running": "cyan", "succeeded": "green"}


class View:
    """The view scrolls what has happened above live tables of the workloads and nodes."""

    def __init__(self, client: Client, console: Console) -> None:
        self._client, self._console = client, console
        self._live = Live(console=console, auto_refresh=False)
        self._began, self._heard = time.monotonic(), 0
        self._restarts: set[str] = set()

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._console.print()

    def say(self, message: str, style: str = "") -> None:
        line = Text.assemble(
            (f"{time.monotonic() - self._began:3.0f}s ", "dim"), (plain(message), style)
        )
        self._console.print(line, soft_wrap=True)

    def update(self, workloads: list[WorkloadView], nodes: list[NodeView]) -> None:
        """Print the audit rows and restarts that are new, and redraw the tables."""
        for row in self._client.audit(after=self._heard):
            self._heard = row["id"]
            if row["action"] in _SHOWN:
                self.say(row["message"], _SHOWN[row["action"]])
        for workload in workloads:
            for attempt in workload["attempts"][1:] if workload["tasks"] == 1 else ():
                if attempt["id"] not in self._restarts:
                    self._restarts.add(attempt["id"])
                    self.say(f"{workload['name']} resumes. {attempt['reason']}", "cyan")
        self._live.update(Group("", _workloads(workloads), "", _nodes(nodes)), refresh=True)


def _workloads(workloads: list[WorkloadView]) -> Table:
    """Return the table of workloads."""
    table = Table(
        "WORKLOAD", "TEAM", "STATE", "WHERE", "PROGRESS", "COST", box=None, pad_edge=False
    )
    for workload in workloads:
        step = max((attempt["step"] or 0 for attempt in workload["attempts"]), default=0)
        saved = f"saved step {step}" if step and not workload["ended"] else ""
        progress = (
            f"{workload['tasks_succeeded']} of {workload['tasks']} trials"
            if workload["tasks"] > 1
            else saved
        )
        state = Text(workload["state"], _STATES.get(workload["state"], "red"))
        table.add_row(
            workload["name"],
            workload["team"],
            state,
            where(workload),
            progress,
            format_money(workload["cost"], "USD"),
        )
    return table


def _nodes(nodes: list[NodeView]) -> Table:
    table = Table("NODE", "MARKET", "STATE", "GPUS IN USE", "PER HOUR", box=None, pad_edge=False)
    for node in nodes:
        price = format_money(node["price"], "USD") if node["price"] else ""
        table.add_row(
            node["id"],
            node["market"],
            node["state"],
            f"{node['gpus_in_use']} of {node['gpus']}",
            price,
        )
    return table
