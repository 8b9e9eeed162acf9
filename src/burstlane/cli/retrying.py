"""`retry`."""

from argparse import ArgumentParser, Namespace

from burstlane.cli.output import note, print_json
from burstlane.client import Client


def retry_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a job's name or id")
    parser.add_argument("--failed", action="store_true", help="only the tasks that did not succeed")
    parser.add_argument("--fresh", action="store_true", help="without the checkpoints that it made")


def retry(args: Namespace) -> None:
    accepted = Client().retry(args.name, failed=args.failed, fresh=args.fresh)
    for warning in accepted["warnings"]:
        note(f"warning: {warning}")
    if args.json:
        print_json(accepted)
    else:
        print(accepted["id"])
