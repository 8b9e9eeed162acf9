"""`nodes` and `spot`."""

import sys
from argparse import ArgumentParser, Namespace

from burstlane.cli.output import note_rehearsal, plain, print_json, print_table
from burstlane.client import Client
from burstlane.model.money import format_money


def nodes_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("release", "resume"))
    parser.add_argument("names", nargs="*", metavar="NODE", help="the rented nodes to release")
    every = "list the owned ones too; with `release`, the emergency stop"
    parser.add_argument("-a", "--all", action="store_true", help=every)
    pace = parser.add_mutually_exclusive_group()
    pace.add_argument("--now", action="store_true", help="release without letting work save")
    pace.add_argument("--drain", action="store_true", help="with --all: let work save first")
    parser.add_argument("-c", "--config", metavar="FILE", help="for --all with the server down")


def nodes(args: Namespace) -> int | None:
    if args.action:
        from burstlane.cli.commands.admin.rescue import node_action

        return node_action(args)
    _list_nodes(args)
    return None


def _list_nodes(args: Namespace) -> None:
    client = Client()
    found = client.nodes(owned_too=args.all)
    info = client.server()
    for pool, why in info["pools_away"].items():
        print(f"warning: pool {pool} can't be used: {why}", file=sys.stderr)
    if args.json:
        return print_json(found)
    if not found:
        return print("No node is rented. `nodes --all` shows the owned ones.")
    print_table(
        ("ID", "POOL", "MARKET", "STATE", "GPUS IN USE", "TEAM", "PER HOUR", "LEASE ENDS"),
        (
            (
                *(it["id"], it["pool"], it["market"], it["state"]),
                f"{it['gpus_in_use']}/{it['gpus']} {it['gpu_model'] or ''}",
                it["team"],
                it["price"] and format_money(it["price"], info["currency"]),
                it["lease_end"] and f"{it['lease_end'][:19]}Z",
            )
            for it in found
        ),
    )
    return note_rehearsal(info["rehearsal_pools"])


def spot(args: Namespace) -> None:
    client = Client()
    pools = client.spot()
    if args.json:
        return print_json(pools)
    rows = [
        (
            *(pool["pool"], it["type"], it["zone"], it["launches"], it["refusals"]),
            *(f"{it['gpu_hours']:,.2f}", it["interruptions"]),
            None if it["per_1000_gpu_hours"] is None else f"{it['per_1000_gpu_hours']:,.1f}",
            f"{it['availability']:.0%}",
        )
        for pool in pools
        for it in pool["zones"]
    ]
    if not rows:
        return print("No spot node has been asked for yet, so the assumed rates stand.")
    counts = ("LAUNCHES", "REFUSALS", "GPU-HOURS", "INTERRUPTIONS", "PER 1,000 GPU-HOURS")
    print_table(("POOL", "TYPE", "ZONE", *counts, "AVAILABLE"), rows)
    for alert in filter(None, (pool["alert"] for pool in pools)):
        print(plain(f"alert: {alert}"))
    return note_rehearsal(client.server()["rehearsal_pools"])
