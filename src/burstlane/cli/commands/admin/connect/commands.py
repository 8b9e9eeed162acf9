"""The flags of `connect` and `disconnect`."""

from argparse import ArgumentParser, Namespace

from burstlane.model.providers.regions import REGIONS

SMALL_CAP = 4


def connect_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("cloud", choices=tuple(REGIONS))
    add("--region", required=True, help="where nodes are rented, and their bucket lies")
    add("--budget", metavar="AMOUNT", help="burst spend per calendar month, for all teams")
    add("--pool", metavar="NAME", help="by default CLOUD-REGION")
    add("--max-gpus", type=int, metavar="N", help=f"the pool's hard cap (default: {SMALL_CAP})")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any other key of the pool, such as gcp.project=ID; may be repeated",
    )
    add("-c", "--config", metavar="FILE", help="by default ./burstlane.yaml, or the last one used")
    add("-y", "--yes", action="store_true", help="create without asking")


def connect(args: Namespace) -> int:
    from burstlane.cli.commands.admin.connect.connect import connect_pool

    return connect_pool(args)


def disconnect_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("pool", metavar="POOL")
    add("-c", "--config", metavar="FILE", help="by default ./burstlane.yaml, or the last one used")
    add("-y", "--yes", action="store_true", help="remove without asking, but never data")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--delete-data", action="store_true", help="delete the bucket's files too")
    data.add_argument("--keep-data", action="store_true", help="leave the bucket as it is")


def disconnect(args: Namespace) -> int:
    from burstlane.cli.commands.admin.connect.disconnect import disconnect_pool

    return disconnect_pool(args)
