"""`top` shows how much of their GPUs, CPUs and memory workloads really use."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from burstlane.cli.output import print_json, print_table
from burstlane.client import Client, InputError
from burstlane.model.units import format_duration, format_size

if TYPE_CHECKING:
    from burstlane.model.api.use import MemberUseView, UseView

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_CHART_WIDTH = 40


def top_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "name",
        metavar="NAME",
        nargs="?",
        help="show this workload's use over time (default: the latest use of all that runs)",
    )
    add("--task", type=int, metavar="N", help="with NAME: only this shard, trial or replica")
    add("--node", type=int, metavar="N", help="with NAME: only this node of a gang, counted from 0")
    add("-w", "--watch", action="store_true", help="keep it up to date until Ctrl-C")


def top(args: Namespace) -> None:
    if args.name is None and (args.task, args.node) != (None, None):
        raise InputError("--task and --node are about one workload. Name it.")
    client = Client()
    show = _show_everything if args.name is None else _show_one
    if args.watch:
        from burstlane.cli.commands.work.watch import keep_showing

        keep_showing(lambda: show(client, args), as_json=args.json)
    show(client, args)


def _show_everything(client: Client, args: Namespace) -> None:
    members = client.top()
    if args.json:
        return print_json(members)
    if not members:
        return print("Nothing is running. `burstlane top NAME` shows what an earlier job used.")
    return _print_members(members)


def _show_one(client: Client, args: Namespace) -> None:
    """Print a workload's running members, or else its last ones, and then its history."""
    use = client.use(args.name, task=args.task, node=args.node)
    if args.json:
        return print_json(use)
    if not use["members"]:
        return print(
            f"Nothing of {use['name']} has run there. `burstlane why` says what it awaits."
        )
    _print_members([member for member in use["members"] if member["live"]] or use["members"])
    if not use["history"]:
        return print("\nThere is no reading. The first comes a few seconds after a command starts.")
    print()
    _print_history(use)
    if measured := use["measured_gpu_hours"]:
        busy = use["busy_gpu_hours"]
        print(
            f"\nBusy for {busy:,.2f} of {measured:,.2f} measured GPU-hours ({busy / measured:.0%})."
        )
    return None


def _print_members(members: Sequence[MemberUseView]) -> None:
    def row(member: MemberUseView) -> list[object]:
        held = member["allocated"]
        used: Any = member["latest"] or {}
        return [
            *(member["name"], member["team"], member["task"], member["attempt"], member["node"]),
            held["gpus"] or None,
            _percent(used.get("gpu")),
            _percent(member["mean_gpu"]),
            _of(format_size, used.get("gpu_memory"), held["gpu_memory"]),
            _of(_cores, used.get("cpus"), held["cpus"]),
            _of(format_size, used.get("memory"), held["memory"]),
        ]

    header = ("NAME", "TEAM", "TASK", "ATTEMPT", "NODE", "GPUS", "BUSY", "MEAN")
    print_table((*header, "GPU MEMORY", "CPUS", "MEMORY"), map(row, members))


def _print_history(use: UseView) -> None:
    """Print a line of bars for each resource that was measured."""
    held, rows = use["members"][-1]["allocated"], []
    history: list[Any] = use["history"]
    resources: tuple[tuple[str, str, float | None, Callable[[Any], str | None]], ...] = (
        ("GPU", "gpu", 1, _percent),
        ("GPU memory", "gpu_memory", held["gpu_memory"], format_size),
        ("CPUs", "cpus", held["cpus"], _cores),
        ("Memory", "memory", held["memory"], format_size),
    )
    for title, key, whole, in_words in resources:
        values = [point[key] for point in history]
        if known := [value for value in values if value is not None]:
            bars = _bars(values, max(whole or 0, *known))
            rows.append((title, bars, in_words(sum(known) / len(known)), in_words(max(known))))
    span = format_duration(use["step_s"] * len(history))
    print_table(("ON EACH NODE", f"OVER {span}", "MEAN", "MOST"), rows)


def _bars(values: Sequence[float | None], full: float) -> str:
    """Draw the values as one line of bars, with a gap where there is none."""
    bars = _BARS if (sys.__stdout__ and "utf" in sys.__stdout__.encoding.lower()) else _PLAIN_BARS
    width, line = min(len(values), _CHART_WIDTH), ""
    for column in range(width):
        some = values[column * len(values) // width : (column + 1) * len(values) // width]
        known = [value for value in some if value is not None]
        share = sum(known) / len(known) / full if known and full else 0
        line += bars[round(share * (len(bars) - 1))] if known else " "
    return line


def _of(in_words: Callable[[float], str], used: float | None, held: float | None) -> str | None:
    if used is None:
        return None
    return f"{in_words(used)} of {in_words(held)}" if held else in_words(used)


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _cores(cores: float) -> str:
    return f"{round(cores, 1):g}"
