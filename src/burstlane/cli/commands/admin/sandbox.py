"""`sandbox reclaim` and `sandbox bill` act on the sandbox cloud itself, with no server."""

from argparse import ArgumentParser, Namespace

from burstlane.cli.embedded import own_home
from burstlane.cli.output import print_json, print_table
from burstlane.clouds.sandbox.account import REHEARSAL, SandboxAccount
from burstlane.model.errors import InputError
from burstlane.model.money import format_money
from burstlane.model.units import format_duration


def sandbox_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("reclaim", "bill"),
        help="`reclaim` interrupts a spot node; `bill` shows what the sandbox would have charged",
    )
    parser.add_argument("node", nargs="?", metavar="NODE", help="the spot node to reclaim")


def sandbox(args: Namespace) -> None:
    """Give a spot node its reclaim notice, or print the sandbox's own account of node time."""
    account = SandboxAccount(own_home().path)
    if (args.action == "reclaim") != (args.node is not None):
        raise InputError("Say `sandbox reclaim NODE` or `sandbox bill`. `nodes` lists the nodes.")
    if args.action == "reclaim":
        notice_s = account.reclaim(args.node)
        if args.json:
            return print_json({"id": args.node, "notice_s": notice_s, "note": REHEARSAL})
        return print(
            f"{args.node} has its notice, and at most {format_duration(notice_s)}. {REHEARSAL}"
        )
    bill = account.bill()
    if args.json:
        return print_json(bill)
    currency = bill["currency"] or "USD"
    rows = [
        (
            *(vm["id"], vm["pool"], vm["market"], vm["end_reason"] or "running"),
            format_duration(vm["seconds"]),
            format_money(vm["cost"], currency),
        )
        for vm in bill["vms"]
    ]
    total = ("total", "", "", "", "", format_money(bill["total"], currency))
    print_table(("MACHINE", "POOL", "MARKET", "STATE", "TIME", "COST"), [*rows, total])
    return print(REHEARSAL)
