"""The `release-held` command hands the jobs that are held for burstlane back to their clusters."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from burstlane.cli.output import print_json
from burstlane.control.adapters import engine_of
from burstlane.model.errors import BurstlaneError
from burstlane.operations.config_file import read_config


def release_held_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        default=Path("burstlane.yaml"),
        metavar="FILE",
        help="the config that lists the clusters (default: burstlane.yaml)",
    )


def release_held(args: Namespace) -> int:
    """Release the held jobs of every shared pool, without a server or a database.

    One cluster that is down does not hold up the others.
    """
    config = read_config(args.config)
    released: dict[str, list[str]] = {}
    errors: dict[str, str] = {}
    for name in [name for name, pool in config.pools.items() if pool.shared]:
        try:
            with closing(engine_of(config, name, args.config.parent, "")) as engine:
                released[name] = list(engine.release_held())
        except (BurstlaneError, OSError) as error:
            errors[name] = str(error)
            print(f"error: pool {name}: {error}", file=sys.stderr)
    if args.json:
        print_json({"released": released, "errors": errors})
    else:
        for name, jobs in released.items():
            print(f"{name}: released {', '.join(jobs) or 'nothing; no marked job is held'}")
    return 1 if errors else 0
