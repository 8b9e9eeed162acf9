"""`bridge` runs the WireGuard endpoint, and `slurm-prolog` prints Slurm's isolation script."""

import fcntl
import os
import signal
import threading
from argparse import ArgumentParser, Namespace
from pathlib import Path

from burstlane.cli.output import note, print_json, print_table
from burstlane.client._api import Api
from burstlane.client._transport import own_home
from burstlane.model.errors import BurstlaneError, InputError, near_miss


def bridge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("run", "status", "down"),
        default="run",
        help="run the endpoint (the default), check it from anywhere, or remove its tunnel",
    )


def bridge(args: Namespace) -> int:
    """Run the endpoint until SIGTERM, check it, or take it down."""
    if args.action == "status":
        return _status(args)
    if os.geteuid():
        raise InputError("The bridge makes a network interface and firewall rules. Run it as root.")
    from burstlane.bridge import endpoint

    home = own_home().path
    home.mkdir(0o700, parents=True, exist_ok=True)
    with (home / "bridge.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BurstlaneError("A bridge is running here. Stop that one first.") from None
        if args.action == "down":
            endpoint.take_down(home)
            print_json({"up": False}) if args.json else print("The tunnel and its rules are gone.")
            return 0
        from burstlane.operations.logs import start_logging

        start_logging("info")
        stop, api = threading.Event(), Api()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        endpoint.Endpoint(home, lambda report: api.post("/bridge/sync", report)).run(stop)
    note(
        "The tunnel and its rules stay, for the nodes in it. `burstlane bridge down` removes them."
    )
    return 0


def _status(args: Namespace) -> int:
    """Print the checks of the rented nodes' way home. The exit code is 1 if one fails."""
    findings = Api().get("/bridge")
    if args.json:
        print_json(findings)
    elif findings:
        rows = [
            (finding["check"], finding["level"], f"{finding['detail']} {finding['fix']}")
            for finding in findings
        ]
        print_table(("CHECK", "RESULT", "DETAIL"), rows)
    else:
        print("No pool rents real machines, so nothing needs a bridge.")
    return int(any(finding["level"] == "failure" for finding in findings))


def slurm_prolog_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pool", nargs="?", help="the Slurm pool (default: the only one)")
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        default=Path("burstlane.yaml"),
        metavar="FILE",
        help="the config that has the pool (default: burstlane.yaml)",
    )


def slurm_prolog(args: Namespace) -> None:
    """Print the Prolog script for a Slurm pool's isolated networks."""
    from burstlane.engines.slurm.isolation import PROLOG, prolog_script
    from burstlane.model.config.slurm import SlurmPool
    from burstlane.operations.config_file import read_config

    pools = read_config(args.config).pools_of(SlurmPool)
    name = args.pool or (min(pools) if len(pools) == 1 else "")
    if name not in pools:
        hint = near_miss(name, pools) if pools else f"{args.config} has none."
        raise InputError(f"Name a pool with `engine: slurm`. {hint}")
    if not (networks := pools[name].slurm.isolated_networks):
        raise InputError(
            f"Pool {name!r} has no `slurm.isolated_networks`. List the networks that its nodes, "
            "owned and rented, are on."
        )
    script = prolog_script(networks)
    print_json({"path": PROLOG, "script": script}) if args.json else print(script, end="")
