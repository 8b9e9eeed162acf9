"""This module declares the flags of `connect` and `disconnect`, whose code is imported on use."""

from argparse import ArgumentParser, Namespace

from burstlane.cli.commands.admin.connect import SMALL_CAP
from burstlane.clouds.connector import connectable_clouds


def connect_arguments(parser: ArgumentParser) -> None:
    """Add the flags that describe the new pool."""
    add = parser.add_argument
    add("cloud", choices=tuple(connectable_clouds()), help="the cloud to rent from")
    add(
        "--region",
        required=True,
        help="the region in which nodes are rented and their bucket is made",
    )
    add(
        "--budget",
        metavar="AMOUNT",
        help="the most that all teams together may spend on rented nodes in a calendar month",
    )
    add("--pool", metavar="NAME", help="the new pool's name (default: CLOUD-REGION)")
    add(
        "--max-gpus",
        type=int,
        metavar="N",
        help=f"the most GPUs that the pool may rent at once (default: {SMALL_CAP})",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set any other key of the pool, such as disk_size=500GB; may be repeated",
    )
    add(
        "-c",
        "--config",
        metavar="FILE",
        help="the config file to change (default: ./burstlane.yaml, or the last one used)",
    )
    add("-y", "--yes", action="store_true", help="create the cloud resources without asking")


def connect(args: Namespace) -> int:
    from burstlane.cli.commands.admin.connect.connect import connect_pool

    return connect_pool(args)


def disconnect_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("pool", metavar="POOL", help="the pool to remove")
    add(
        "-c",
        "--config",
        metavar="FILE",
        help="the config file to change (default: ./burstlane.yaml, or the last one used)",
    )
    add(
        "-y",
        "--yes",
        action="store_true",
        help="remove the cloud resources without asking; this never deletes data",
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--delete-data", action="store_true", help="delete the bucket's files too")
    data.add_argument("--keep-data", action="store_true", help="leave the bucket as it is")


def disconnect(args: Namespace) -> int:
    from burstlane.cli.commands.admin.connect.disconnect import disconnect_pool

    return disconnect_pool(args)
