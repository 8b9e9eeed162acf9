"""The `burstlane` command. Only the chosen command's module is imported, so it starts quickly.

A command `name` is two functions in its module: `name_arguments(parser)`, which is optional, and
`name(args)`, which returns the exit code or None. If its parser has a default for `command`, that
receives the words after `--`.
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

COMMANDS = {
    "demo": ("demo.tour", "watch real training burst, lose a spot node and resume"),
    "init": ("commands.admin.init", "write a first burstlane.yaml"),
    "connect": ("commands.admin.connect.commands", "set up a cloud region as a burst pool"),
    "disconnect": (
        "commands.admin.connect.commands",
        "remove a pool, and all that `connect` made for it",
    ),
    "check": ("commands.work.files", "validate a config or workload file"),
    "doctor": (
        "commands.admin.doctor.command",
        "test the installation, and name the fix for each failure",
    ),
    "import": ("commands.work.import_files", "turn a SkyPilot or dstack file into a workload"),
    "completion": ("completion", "print a shell's completion script"),
    "schema": ("commands.work.files", "print a file format's JSON Schema"),
    "up": ("commands.admin.server", "start the embedded server, or reload its config"),
    "down": ("commands.admin.server", "stop the embedded server"),
    "server": ("commands.admin.server", "run the server in the foreground"),
    "servers": ("commands.admin.server", "list the servers, and which of them leads"),
    "gateway": ("commands.admin.gateway", "run a gateway, which passes requests on to services"),
    "backup": ("commands.admin.backup", "write the database to a file"),
    "restore": ("commands.admin.backup", "load a backup, and start paused"),
    "recover": (
        "commands.admin.rescue",
        "with the database lost, find the rented nodes and run their jobs again",
    ),
    "resume": ("commands.admin.backup", "let a restored installation start work again"),
    "login": ("commands.work.sign_in", "sign in to a shared server"),
    "logout": ("commands.work.sign_in", "end that sign-in"),
    "whoami": ("commands.work.sign_in", "show who you are, and your roles"),
    "token": ("commands.admin.access", "create, list or revoke tokens"),
    "secret": ("commands.admin.access", "set, list or delete a team's secrets"),
    "submit": ("commands.work.submit", "hand in a workload"),
    "run": ("commands.work.submit", "hand in a workload, follow it and exit with its code"),
    "ps": ("commands.work.workloads", "list workloads"),
    "logs": ("commands.work.workloads", "show a workload's output"),
    "wait": ("commands.work.workloads", "wait for a workload to end"),
    "cancel": ("commands.work.workloads", "stop a workload"),
    "retry": ("commands.work.submit", "run a job again, from its checkpoints"),
    "outputs": ("commands.work.workloads", "download a workload's output files"),
    "why": ("commands.work.workloads", "explain where a workload is, and what else was considered"),
    "dashboard": ("commands.work.dashboard", "open the dashboard, signed in"),
    "nodes": (
        "commands.admin.fleet",
        "list live nodes; `nodes release --all` is the emergency stop",
    ),
    "export": (
        "commands.admin.export",
        "write Terraform for each cloud's network, reaper and guard rails",
    ),
    "cost": (
        "commands.cost.cost",
        "who spent what; statements, unit costs, reconciling and closing a month",
    ),
    "findings": ("commands.cost.advisories", "show what wastes money, and what to do about it"),
    "alerts": ("commands.cost.advisories", "list alerts and their delivery, or test the channels"),
    "audit": ("commands.cost.audit", "show, verify or export the audit log; trace a dataset"),
    "bridge": (
        "commands.admin.bridge",
        "run the WireGuard endpoint by which rented nodes reach home",
    ),
    "slurm-prolog": (
        "commands.admin.bridge",
        "print the Prolog that keeps users' jobs apart on the network",
    ),
    "release-held": ("commands.admin.clusters", "release every held job, before uninstalling"),
    "spot": (
        "commands.admin.fleet",
        "show spot interruptions per 1,000 GPU-hours, by zone, and any drift",
    ),
    "sandbox": ("commands.admin.sandbox", "take a rehearsal node away, or read the rehearsal bill"),
    "checkpoints": ("commands.work.checkpoints", "list, verify or export checkpoints"),
    "budgets": (
        "commands.cost.budgets",
        "show what each budget has spent and reserved, and its forecast",
    ),
    "offers": ("commands.plan.offers", "compare the clouds' prices"),
    "advise": ("commands.plan.advise", "spot arithmetic for one job"),
    "plan": ("commands.plan.plan", "what to own, reserve and burst, from a cluster's history"),
}


def main(argv: Sequence[str] | None = None) -> int:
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
    if not words or words[0] in ("-h", "--help", "help"):
        print("usage: burstlane COMMAND [--json] [--help] ...\n")
        print("Keep steady AI work on the GPUs you own and burst the peaks to the cloud.\n")
        for name, (_, summary) in COMMANDS.items():
            print(f"  {name:<12} {summary}")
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


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def parser_of(name: str) -> argparse.ArgumentParser:
    module_name, summary = COMMANDS[name]
    module = importlib.import_module(f"burstlane.cli.{module_name}")
    parser = argparse.ArgumentParser(f"burstlane {name}", description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print JSON")
    function = name.replace("-", "_")
    if add_arguments := getattr(module, f"{function}_arguments", None):
        add_arguments(parser)
    parser.set_defaults(run_command=getattr(module, function + "_" * keyword.iskeyword(function)))
    return parser
