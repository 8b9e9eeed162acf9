"""The demo fills home, bursts, loses a spot node, resumes, and checks the result."""

import json
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from rich.console import Console

from burstlane.cli import embedded
from burstlane.cli.commands.cost.cost import print_cost
from burstlane.cli.commands.work.dashboard import signed_in
from burstlane.cli.demo.scenario import STEPS, DemoSetup, choose_setting, workloads
from burstlane.cli.demo.view import View
from burstlane.cli.output import print_json
from burstlane.client import BurstlaneError, Client
from burstlane.clouds.sandbox.account import REHEARSAL, SandboxAccount
from burstlane.model.api.workloads import WorkloadView
from burstlane.model.app_folder import AppFolder
from burstlane.model.money import format_money
from burstlane.supervisor import processes

_GIVE_UP_S = 300
_OPENING = """\
Home has one GPU. `reference` trains a small language model there, undisturbed.
`train` is the same job, and has to burst to spot. So does a `sweep` of learning rates.
`claims` reads on-prem data, so it waits for home."""


def demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prices", metavar="FILE", help="use the real GPU prices in this CSV file")
    parser.add_argument(
        "--spot-trace",
        metavar="DIR",
        help="let the recorded spot availability in this folder interrupt the node",
    )
    parser.add_argument("--stay", action="store_true", help="keep the dashboard up until Ctrl-C")


def demo(args: Namespace) -> int:
    """Run the tour. It fails unless the interrupted job ends with the reference's weights."""
    setting = choose_setting(args.prices, args.spot_trace)
    console = Console(stderr=args.json, highlight=False, markup=False, soft_wrap=True)
    console.print("\n".join([REHEARSAL, _OPENING, *setting.sources, ""]))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with _installation(setting) as (folder, client):
        account = SandboxAccount(folder / "home")
        console.print(f"Watch it in the dashboard, too: {signed_in(client)}\n")
        with View(client, console) as view:
            for workload in workloads():
                client.submit(workload, folder=folder / "code")
            _watch(client, view, None if args.spot_trace else account)
        outcome = _outcome(client, account, folder)
        if args.json:
            print_json(outcome)
        else:
            _print_outcome(outcome)
        if args.stay:
            sys.stdout.flush()
            console.print(f"\nThe dashboard stays up until Ctrl-C: {signed_in(client)}")
            with suppress(KeyboardInterrupt):
                signal.pause()
        elif not args.json:
            print("To look around the dashboard afterwards: burstlane demo --stay")
    return 0 if outcome["identical"] and outcome["interrupted"] and not outcome["nodes_left"] else 1


@contextmanager
def _installation(setting: DemoSetup) -> Iterator[tuple[Path, Client]]:
    """Run a server in a temporary folder, and leave no process or file behind."""
    with tempfile.TemporaryDirectory(prefix="burstlane-demo-") as scratch:
        folder = Path(scratch).resolve()
        home, config = AppFolder(str(folder / "home")), folder / "burstlane.yaml"
        (folder / "code").mkdir()
        (folder / "code/train.py").write_text(files(__package__).joinpath("train.py").read_text())
        config.write_text(json.dumps(setting.config(with_trace=False)))
        try:
            embedded.start(home, config)
            with Client(home=home.path) as client:
                # A trace plays from when it is loaded, so that is left until the server is up.
                config.write_text(json.dumps(setting.config(with_trace=True)))
                client.reload()
                yield folder, client
        finally:
            with suppress(BurstlaneError):
                if embedded.is_up(home):
                    embedded.start(home, config)  # If it is still starting, this waits for it.
                    embedded.stop(home, cancel=True)
            for machine in SandboxAccount(home.path).machines():
                machine.power_off("released")
            processes.kill_all(home.path)


def _watch(client: Client, view: View, reclaimer: SandboxAccount | None) -> None:
    """Show progress until all has ended. With a `reclaimer`, interrupt `train` once on the way."""
    deadline = time.monotonic() + _GIVE_UP_S
    while time.monotonic() < deadline:
        jobs, nodes = client.workloads(ended_too=True), client.nodes(owned_too=True)
        view.update(jobs, nodes)
        if all(job["ended"] for job in jobs) and all(node["market"] == "owned" for node in nodes):
            return
        if reclaimer and (node := _node_to_reclaim(jobs)):
            view.say(
                f"The cloud takes its spot node back: burstlane sandbox reclaim {node}", "bold"
            )
            reclaimer.reclaim(node)
            reclaimer = None
        time.sleep(0.25)
    raise BurstlaneError(f"The demo did not finish in {_GIVE_UP_S}s. Is the machine overloaded?")


def _node_to_reclaim(jobs: list[WorkloadView]) -> str | None:
    """Return the spot node of `train` once a third of its steps are saved."""
    for attempt in next(job for job in jobs if job["name"] == "train")["attempts"]:
        if (
            attempt["market"] == "spot"
            and not attempt["ended"]
            and (attempt["step"] or 0) > STEPS / 3
        ):
            return attempt["node"]
    return None


def _outcome(client: Client, account: SandboxAccount, folder: Path) -> dict[str, Any]:
    """Gather the jobs' results, the costs and the sandbox's bill."""
    jobs, results = client.workloads(ended_too=True), {}
    for job in jobs:
        if job["state"] != "succeeded":
            log = b"".join(chunk.data for chunk in client.logs(job["id"])).decode(errors="replace")
            raise BurstlaneError(f"{job['name']} {job['state']}: {job['message']}\n{log[-2000:]}")
        into = folder / "results" / job["name"]
        names = client.outputs(job["id"], into)
        results[job["name"]] = [json.loads((into / name).read_text()) for name in names]
    train, bill = next(job for job in jobs if job["name"] == "train"), account.bill()
    return {
        "identical": results["train"][0]["weights_sha256"]
        == results["reference"][0]["weights_sha256"],
        "interrupted": any(attempt["state"] == "reclaimed" for attempt in train["attempts"]),
        "nodes_left": sum(vm["running"] for vm in bill["vms"]),
        "results": results,
        "workloads": jobs,
        "cost": client.cost("all"),
        "sandbox_bill": bill,
        "note": REHEARSAL,
    }


def _print_outcome(outcome: dict[str, Any]) -> None:
    """Tell the user what the demo has shown."""
    results = outcome["results"]
    train, best = results["train"][0], min(results["sweep"], key=lambda trial: trial["loss"])
    if outcome["interrupted"]:
        print(f"`train` lost its node and resumed from step {train['resumed_from']} of {STEPS}.")
    else:
        print("`train` was never interrupted, so this run shows nothing about resuming.")
    print(f"Its loss fell from {train['first_loss']:.2f} to {train['loss']:.2f}.")
    print(
        f"Its weights are {'' if outcome['identical'] else 'NOT '}bit-identical to the reference's:"
    )
    for name in ("reference", "train"):
        print(f"  {name:<10} sha256 {results[name][0]['weights_sha256']}")
    print(f"The sweep's best learning rate is {best['lr']}, with loss {best['loss']:.2f}.\n")
    print_cost(outcome["cost"])
    billed = format_money(outcome["sandbox_bill"]["total"], "USD")
    print(f"The sandbox's own bill is {billed}. Rented nodes left: {outcome['nodes_left']}.")
    print(REHEARSAL)
