"""`rollback` takes a service or a worker back to its version before."""

from argparse import ArgumentParser, Namespace

from burstlane.cli.output import plain, print_json
from burstlane.client import Client


def rollback_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a service's or a worker's name, or the id of the version to leave",
    )


def rollback(args: Namespace) -> None:
    reply = Client().rollback(args.name)
    if args.json:
        print_json(reply)
    elif reply["ids"]:
        print(plain(f"The version before is rolling out again, as {reply['id']}."))
    else:
        print(plain(f"The update is stopping, and version {reply['id']} goes on."))
