"""This is the `plan` command. `--summary` has to be quick, so the planner is imported
only on use.
"""

import argparse

from burstlane.cli.commands.plan.history_options import (
    add_history_arguments,
    print_summary,
    read_options,
)
from burstlane.cli.output import print_json
from burstlane.model.errors import InputError
from burstlane.planner.history import History, read_history, summarise
from burstlane.planner.settings import FLEET, PRICES, PROFILE


def plan_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the inputs and outputs, a flag for each assumption, and those for reading a history."""
    parser.usage = "%(prog)s [HISTORY ... | --example] [--report plan.html] [options]"
    add = parser.add_argument
    add(
        "history",
        nargs="*",
        metavar="HISTORY",
        help="files with the cluster's history: sacct output, pods, Prometheus, CSV, Excel and"
        " more",
    )
    add("--example", action="store_true", help="plan for a made-up history")
    add("--summary", action="store_true", help="say what the history holds, but make no plan")
    add("--report", metavar="FILE", help="write the plan as one self-contained web page")
    add(
        "--write-config",
        nargs="?",
        const="burstlane.yaml",
        metavar="FILE",
        help="write a starting config for the plan (default: burstlane.yaml)",
    )
    add(
        "-c",
        "--config",
        metavar="FILE",
        help="replay this config as one more option, and use its prices",
    )
    add(
        "--assume",
        metavar="FILE",
        help="a YAML file with the assumptions below, which may differ for each team or type",
    )
    add(
        "--by",
        choices=["team", "type"],
        help="give a verdict for each team, or for each type of work (default: team)",
    )
    add(
        "--prices",
        metavar="FILE",
        help="a CSV file of list prices, to use in place of the few built-in ones",
    )
    add(
        "--spot-trace",
        metavar="DIR",
        help="a folder of recorded spot availability, to use in place of an interruption rate",
    )
    for title, settings in (("prices", PRICES), ("fleet", FLEET), ("the work", PROFILE)):
        group = parser.add_argument_group(f"assumptions: {title}")
        for setting in settings:
            default = f" (default: {setting.default})" if setting.default else ""
            text = f"{setting.label}{default}".replace("%", "%%")
            group.add_argument(setting.flag, metavar=setting.kind.metavar, help=text)
    add_history_arguments(parser)


def plan(args: argparse.Namespace) -> None:
    """Make a plan from a history, or with `--summary` only say what the history holds."""
    if bool(args.history) == args.example:
        raise InputError("Name the files of a history, or else try `burstlane plan --example`.")
    if not args.summary:
        from burstlane.cli.commands.plan.make_plan import plan_and_show

        plan_and_show(args, lambda: _history(args))
    elif args.report or args.write_config:
        raise InputError("--summary makes no plan, so it writes no file. Leave it out.")
    elif args.json:
        print_json({"history": summarise(_history(args)), "options": [], "verdict": None})
    else:
        print_summary(summarise(_history(args)))


def _history(args: argparse.Namespace) -> History:
    if args.example:
        from burstlane.planner.example import example_history

        return example_history()
    return read_history(args.history, read_options(args))
