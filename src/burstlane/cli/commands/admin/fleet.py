"""`nodes` lists and releases nodes, and `spot` shows how spot nodes have fared."""

import sys
from argparse import ArgumentParser, Namespace

from burstlane.cli.output import note_rehearsal, plain, print_json, print_table
from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.model.api.workloads import hourly_burn
from burstlane.model.money import format_money
from burstlane.model.roles import EVERY_TEAM


def nodes_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("release", "resume"),
        help="`release` returns rented nodes; `resume` allows renting again after an emergency"
        " stop (default: list the nodes)",
    )
    parser.add_argument("names", nargs="*", metavar="NODE", help="the rented nodes to release")
    every = "also list owned nodes; with `release`, return all rented nodes and rent no more"
    parser.add_argument("-a", "--all", action="store_true", help=every)
    pace = parser.add_mutually_exclusive_group()
    pace.add_argument(
        "--now", action="store_true", help="release at once, without letting work save"
    )
    pace.add_argument(
        "--drain", action="store_true", help="with `release --all`: let work save first"
    )
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        help="the config to use for `release --all` if the server is down",
    )


def nodes(args: Namespace) -> int | None:
    if args.action:
        from burstlane.cli.commands.admin.rescue import node_action

        return node_action(args)
    _list_nodes(args)
    return None


def _list_nodes(args: Namespace) -> None:
    """Print the table of nodes, after a warning for each pool that does not answer."""
    client = Client()
    found = client.nodes(owned_too=args.all)
    info = client.server()
    for pool, why in info["pools_away"].items():
        print(f"warning: pool {pool} can't be used: {why}", file=sys.stderr)
    if args.json:
        return print_json(found)
    if not found:
        roles = Api(client).get("/session")["roles"]
        whose = "" if EVERY_TEAM in roles else f" for {', '.join(sorted(roles))}"
        return print(f"No node is rented{whose}. `nodes --all` shows the owned ones.")

    def money(amount: str | None) -> str | None:
        return amount and format_money(amount, info["currency"])

    print_table(
        ("ID", "POOL", "MARKET", "STATE", "GPUS IN USE", "TEAM", "PER HOUR", "DISK", "LEASE ENDS"),
        (
            (
                *(node["id"], node["pool"], node["market"], node["state"]),
                f"{node['gpus_in_use']}/{node['gpus']} {node['gpu_model'] or ''}",
                node["team"],
                *(money(node["price"]), money(node["disk_price"])),
                node["lease_end"] and f"{node['lease_end'][:19]}Z",
            )
            for node in found
        ),
    )
    if any(node["price"] for node in found):
        print(f"In all, {money(hourly_burn(found))} an hour.")
    return note_rehearsal(info["rehearsal_pools"])


def spot(args: Namespace) -> None:
    """Print the launches and interruptions of each instance type in each zone."""
    client = Client()
    pools = client.spot()
    if args.json:
        return print_json(pools)
    rows = [
        (
            *(pool["pool"], zone["type"], zone["zone"], zone["launches"], zone["refusals"]),
            *(f"{zone['gpu_hours']:,.2f}", zone["interruptions"]),
            None if zone["per_1000_gpu_hours"] is None else f"{zone['per_1000_gpu_hours']:,.1f}",
            f"{zone['availability']:.0%}",
        )
        for pool in pools
        for zone in pool["zones"]
    ]
    if not rows:
        return print("No spot node has been asked for yet, so the assumed rates stand.")
    counts = ("LAUNCHES", "REFUSALS", "GPU-HOURS", "INTERRUPTIONS", "PER 1,000 GPU-HOURS")
    print_table(("POOL", "TYPE", "ZONE", *counts, "AVAILABLE"), rows)
    for alert in filter(None, (pool["alert"] for pool in pools)):
        print(plain(f"alert: {alert}"))
    return note_rehearsal(client.server()["rehearsal_pools"])
