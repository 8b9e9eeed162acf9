"""This module makes a plan for the `plan` command: it reads the inputs and writes the files."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from burstlane.cli.commands.plan.history_options import print_summary
from burstlane.cli.commands.plan.plan_progress import shown_progress
from burstlane.cli.commands.plan.plan_text import print_plan
from burstlane.cli.output import note, print_json
from burstlane.clouds.catalog.price_files import read_prices
from burstlane.clouds.sandbox.trace import read_trace
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.limits import MAX_FILE_BYTES
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.model.yaml.documents import only_tree
from burstlane.operations.config_file import config_with_plug_ins
from burstlane.planner import example, stated_assumptions
from burstlane.planner.assumptions import assume
from burstlane.planner.history import History, summarise
from burstlane.planner.planning import make_plan
from burstlane.planner.report.data import as_json
from burstlane.planner.report.page import MARKER, as_page
from burstlane.planner.report.starter import as_config


def plan_and_show(args: argparse.Namespace, read_history: Callable[[], History]) -> None:
    """Read the inputs and the history, replay the options, and print and write the plan."""
    # Whatever can be refused is refused before the minutes that the replays may take.
    _check_outputs(args)
    config = _read_config(args.config) if args.config else None
    assumptions = _assumptions(args, config)
    prices = read_prices(args.prices) if args.prices else None
    trace = read_trace(args.spot_trace) if args.spot_trace else None
    history = read_history()
    summary = summarise(history)
    if not args.json:
        print_summary(summary)
        sys.stdout.flush()
    if summary["gpu_hours"] == 0 and not (args.report or args.write_config):
        _show_no_demand(summary, as_data=args.json)
        return
    given = assume(history, assumptions, by=args.by, prices=prices, trace=trace)
    with shown_progress(given.currency) as watcher:
        plan = make_plan(history, given, config, watcher)
    # Files come first, so that a reader who closes the pipe early still gets them.
    outputs = [(args.report, as_page), (args.write_config, as_config)]
    for path, render in outputs:
        if path:
            Path(path).write_text(render(plan), encoding="utf-8", errors="replace")
    if args.json:
        print_json(as_json(plan))
    else:
        print_plan(plan, has_report=bool(args.report))
    sys.stdout.flush()
    for path, _ in outputs:
        if path:
            note(f"Wrote {path}")


def _show_no_demand(summary: dict[str, Any], *, as_data: bool) -> None:
    answer = "Don't burst: no GPU was held in this history, so there is nothing to plan for."
    if as_data:
        print_json(
            {"history": summary, "options": [], "verdict": "do-not-burst", "answer": [answer]}
        )
    else:
        print(f"\n{answer}")


def _assumptions(
    args: argparse.Namespace, config: Config | None
) -> list[stated_assumptions.StatedAssumptions]:
    """Return the assumptions from each source, in rising order of authority."""
    assumptions = []
    currency = stated_assumptions.from_flags({"currency": args.currency}, "USD").values.get(
        "currency"
    )
    currency = currency or (config.currency if config else "USD")
    if args.example and not (args.assume or config):
        assumptions.append(
            stated_assumptions.from_file(example.ASSUMPTIONS, example.NAME, currency)
        )
    if config:
        assumptions.append(stated_assumptions.from_config(config, args.config))
    if args.assume:
        assumptions.append(stated_assumptions.from_file(_read(args.assume), args.assume, currency))
        currency = assumptions[-1].values.get("currency", currency)
    return [*assumptions, stated_assumptions.from_flags(vars(args), currency)]


def _read_config(path: str) -> Config:
    """Read a config for a replay, which needs none of its engines and clouds installed."""
    config = config_with_plug_ins(only_tree(_read(path), path))
    pools = dict(config.pools)
    for name, pool in config.pools_of(SandboxPool).items():
        if trace := pool.spot_trace:
            beside = str(Path(path).parent / Path(trace.path).expanduser())
            changes = {"spot_trace": trace.model_copy(update={"path": beside})}
            pools[name] = pool.model_copy(update=changes)
    return config.model_copy(update={"pools": pools})


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from None


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse an output file that would replace an input, or anything but an older report."""
    inputs = [*args.history, args.config, args.assume, args.prices]
    taken = {Path(path).resolve() for path in inputs if path}
    for flag, name in (("--report", args.report), ("--write-config", args.write_config)):
        if name is None:
            continue
        path = Path(name).resolve()
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{flag} {name}: name a file in a folder that exists.")
        # An older report may be replaced. Anything else there may be somebody's only copy.
        if path in taken or (path.exists() and not (flag == "--report" and _is_our_report(path))):
            raise InputError(f"{flag} would overwrite {name}. Give another name, or remove it.")
        taken.add(path)


def _is_our_report(path: Path) -> bool:
    if not path.stat().st_size:
        return True
    with path.open("rb") as file:
        return MARKER.encode() in file.read(1024)
