"""This is the entry point. It imports only the chosen command's module, so that it starts quickly.

A command `name` is an entry in `GROUPS` and two functions in its module: `name_arguments(parser)`,
which is optional, and `name(args)`, which returns the exit code or None. If its parser has a
default for `command`, that receives the words after `--`.
"""

import argparse
import importlib
import io
import json
import keyword
import os
import sys
from collections.abc import Sequence

from burstlane import __version__
from burstlane.model.errors import BurstlaneError, InputError, near_miss
from burstlane.system.garbage import collect_seldom

# Under each heading of `--help` are its commands, each with its module below `cli` and its summary.
GROUPS = {
    "For researchers: run work and follow it": {
        "demo": ("demo.tour", "watch real training burst, lose a spot node and resume"),
        "run": ("commands.work.submit", "submit a workload, follow its log and exit with its code"),
        "submit": ("commands.work.submit", "submit a workload and return at once"),
        "ps": ("commands.work.workloads", "list workloads and their states"),
        "logs": ("commands.work.workloads", "show a workload's log"),
        "exec": ("commands.work.inside", "open a shell, or run a command, in a running attempt"),
        "forward": ("commands.work.inside", "reach a running attempt's ports from this machine"),
        "top": ("commands.work.top", "show how much of their GPUs, CPUs and memory workloads use"),
        "why": ("commands.work.workloads", "explain where a workload runs, or why it waits"),
        "wait": ("commands.work.workloads", "wait for a workload to end"),
        "cancel": ("commands.work.workloads", "stop a workload"),
        "retry": ("commands.work.submit", "run a job again, from its checkpoints"),
        "rollback": ("commands.work.rollback", "stop a service's update, or undo its last one"),
        "outputs": ("commands.work.workloads", "download a workload's output files"),
        "trials": (
            "commands.work.runs",
            "compare a sweep's trials: values, state, cost and metrics",
        ),
        "show": ("commands.work.runs", "show the command, variables, commit and inputs of a run"),
        "schedules": ("commands.work.runs", "list or remove the schedules of jobs that recur"),
        "checkpoints": ("commands.work.checkpoints", "list, verify or export checkpoints"),
        "dashboard": ("commands.work.dashboard", "open the dashboard in a browser, signed in"),
        "check": ("commands.work.files", "validate a workload file or a config"),
        "import": (
            "commands.work.import_files",
            "turn a SkyPilot or dstack file into a workload file",
        ),
        "schema": (
            "commands.work.files",
            "print the JSON Schema of the workload file or the config",
        ),
        "login": ("commands.work.sign_in", "sign in to a shared server"),
        "logout": ("commands.work.sign_in", "sign out of a shared server"),
        "whoami": ("commands.work.sign_in", "show who you are signed in as, and your roles"),
        "completion": ("completion", "print a shell's completion script"),
    },
    "For planners: decide what to own and what to rent": {
        "plan": (
            "commands.plan.plan",
            "work out what to own, reserve and burst, from a cluster's history",
        ),
        "offers": ("commands.plan.offers", "compare the clouds' GPU prices"),
        "advise": (
            "commands.plan.advise",
            "work out whether spot pays for one job, and how often to checkpoint",
        ),
    },
    "For those who watch cost: see who spent what": {
        "cost": (
            "commands.cost.cost",
            "show spending and statements; reconcile a bill or close a month",
        ),
        "budgets": (
            "commands.cost.budgets",
            "show what each budget has spent and reserved, and its forecast",
        ),
        "findings": ("commands.cost.advisories", "show what wastes money, and what to do about it"),
        "alerts": (
            "commands.cost.advisories",
            "list alerts and their delivery, or test the channels",
        ),
        "audit": (
            "commands.cost.audit",
            "show, verify or export the audit log, or trace a dataset",
        ),
    },
    "For operators: set up an installation": {
        "init": ("commands.admin.init", "write a first burstlane.yaml"),
        "connect": ("commands.admin.connect.commands", "set up a cloud region as a burst pool"),
        "disconnect": (
            "commands.admin.connect.commands",
            "remove a pool, and all that `connect` made for it",
        ),
        "export": (
            "commands.admin.export",
            "write Terraform for the clouds, or systemd units",
        ),
        "doctor": (
            "commands.admin.doctor.command",
            "test the installation, and name the fix for each failure",
        ),
        "token": ("commands.admin.access", "create, list or revoke API tokens"),
        "secret": ("commands.admin.access", "set, list or delete a team's secrets"),
        "slurm-prolog": (
            "commands.admin.bridge",
            "print the Slurm Prolog that keeps users' jobs apart on the network",
        ),
    },
    "For operators: keep it running": {
        "up": ("commands.admin.server", "start the server in the background, or reload its config"),
        "down": ("commands.admin.server", "stop the background server"),
        "server": ("commands.admin.server", "run the server in the foreground"),
        "servers": ("commands.admin.server", "list the servers, and which of them leads"),
        "gateway": (
            "commands.admin.gateway",
            "run a gateway, which passes requests on to services",
        ),
        "bridge": (
            "commands.admin.bridge",
            "run the WireGuard endpoint by which rented nodes reach home",
        ),
        "nodes": (
            "commands.admin.fleet",
            "list or release nodes; `nodes release --all` is the emergency stop",
        ),
        "spot": ("commands.admin.fleet", "show how often spot nodes are interrupted, by zone"),
        "sandbox": (
            "commands.admin.sandbox",
            "interrupt a node of the sandbox cloud, or read its bill",
        ),
        "backup": ("commands.admin.backup", "write the database to a file"),
        "restore": ("commands.admin.backup", "load a backup, and start paused"),
        "resume": ("commands.admin.backup", "let a restored installation start work again"),
        "recover": (
            "commands.admin.rescue",
            "after losing the database, find rented nodes and run their jobs again",
        ),
        "release-held": (
            "commands.admin.clusters",
            "release the cluster's jobs that are held for burstlane, before uninstalling",
        ),
    },
}
COMMANDS = {name: entry for group in GROUPS.values() for name, entry in group.items()}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 2 for wrong input, and 1 for any other failure."""
    if argv is None:  # The process is this command's own.
        collect_seldom()
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not know £.
    try:
        code = _dispatch(words)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Keep the flush at exit quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BurstlaneError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        if "--json" in _split(words)[0]:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130


def _dispatch(words: list[str]) -> int:
    """Answer `--help` and `--version`, or parse the words and run the command that they name."""
    if not words or words[0] in ("-h", "--help", "help"):
        _print_help()
        return 0
    if words[0] == "--version":
        print(f"burstlane {__version__}")
        return 0
    if words[0] == "--json" and len(words) > 1:
        words = [words[1], "--json", *words[2:]] if "--" in words else [*words[1:], "--json"]
    name = words[0]
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {near_miss(name, COMMANDS)}")
    parser = parser_of(name)
    own, command = (words, []) if parser.get_default("command") is None else _split(words)
    args = parser.parse_args(own[1:])
    if command:
        args.command = command
    return args.run_command(args) or 0


def _print_help() -> None:
    print("usage: burstlane COMMAND [--json] [--help] ...\n")
    print("Keep steady AI work on the GPUs you own and burst the peaks to the cloud.")
    for heading, commands in GROUPS.items():
        print(f"\n{heading}")
        for name, (_, summary) in commands.items():
            print(f"  {name:<12} {summary}")
    print("\n`burstlane COMMAND --help` shows a command's options.")


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the words before `--` and those after it."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def parser_of(name: str) -> argparse.ArgumentParser:
    """Import a command's module and build its parser."""
    module_name, summary = COMMANDS[name]
    module = importlib.import_module(f"burstlane.cli.{module_name}")
    parser = argparse.ArgumentParser(f"burstlane {name}", description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    function = name.replace("-", "_")
    if add_arguments := getattr(module, f"{function}_arguments", None):
        add_arguments(parser)
    parser.set_defaults(run_command=getattr(module, function + "_" * keyword.iskeyword(function)))
    return parser
