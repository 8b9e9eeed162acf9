"""`nodes release`, `nodes resume` and `recover` are the commands for emergencies."""

from __future__ import annotations

import os
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from burstlane.cli.embedded import config_file, connect_or_start, own_home
from burstlane.cli.output import note, plain, print_json, print_table
from burstlane.client import ServerAwayError
from burstlane.client._api import Api
from burstlane.model.errors import InputError

if TYPE_CHECKING:
    from burstlane.model.api.rescue import RecoverView, ReleaseView


def node_action(args: Namespace) -> int:
    """Release nodes or allow renting again. The emergency stop also works with the server down."""
    if args.action == "resume":
        if args.names or args.all:
            raise InputError("`nodes resume` takes no node. It ends an emergency stop.")
        reply = Api(connect_or_start()).post("/nodes/resume")
        print_json(reply) if args.json else print("Nodes may be rented again.")
        return 0
    if args.all == bool(args.names):
        raise InputError(
            "Say `nodes release NODE...`, or `nodes release --all` to stop everything."
        )
    at_once = args.now or (args.all and not args.drain)
    try:
        request = {"nodes": args.names, "all": args.all, "at_once": at_once}
        view: ReleaseView = Api().post("/nodes/release", request)
    except ServerAwayError:
        if not (args.all and at_once) or (os.environ.get("BURSTLANE_URL") and not args.config):
            raise
        note("The server does not answer, so the clouds are called from here.")
        view = _without_server(args.config)
    if args.json:
        print_json(view)
    else:
        how = "Deleted" if at_once else "Draining"
        print(plain(f"{how}: {', '.join(view['released'])}.") if view["released"] else "No node.")
        if args.all:
            print("Nothing is rented until `burstlane nodes resume`.")
    return _report(view["errors"])


def _without_server(named: str | None) -> ReleaseView:
    """Delete all rented nodes by calling the clouds from this process."""
    from burstlane.db.database import Database
    from burstlane.db.inbox import Inbox
    from burstlane.db.location import locate
    from burstlane.model.events import ReleaseRequested
    from burstlane.operations.config_file import read_config
    from burstlane.operations.rescue import delete_everything

    home = own_home()
    config, location = read_config(config_file(home, named)), locate(home)
    if not isinstance(location, str) and not home.database.exists():
        raise InputError(
            f"{home.path} has no database, so which nodes are ours is unknown. "
            "Set BURSTLANE_HOME, or use `burstlane recover`."
        )
    with closing(Database(location)) as database:
        # The event keeps the server from renting them all again when it is back.
        Inbox(database).append([ReleaseRequested(time.time(), (), True, "the command line")])
        return delete_everything(config, home.path, database.installation)


def recover_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="list what was found, but change nothing"
    )
    parser.add_argument(
        "--gone-too", action="store_true", help="also recover jobs whose nodes are gone"
    )
    parser.add_argument(
        "--installation",
        action="append",
        default=[],
        metavar="ID",
        help="also delete the nodes of this installation, although the store has none of its "
        "jobs; may be repeated",
    )


def recover(args: Namespace) -> int:
    """Find the nodes and jobs of a lost database, and print what was done with each."""
    request = {
        "dry_run": args.dry_run,
        "installations": args.installation,
        "gone_too": args.gone_too,
    }
    view: RecoverView = Api(connect_or_start()).post("/recover", request)
    if args.json:
        print_json(view)
        return _report(view["errors"])
    if view["nodes"]:
        print_table(
            ("NODE", "POOL", "INSTALLATION", "TEAM", "JOB", "CHECKPOINT", "STATE"),
            [tuple(node.values()) for node in view["nodes"]],
        )
    if view["nodes"] and view["jobs"]:
        print()
    if view["jobs"]:
        rows = [
            (job["id"], job["name"], job["team"], len(job["checkpoints"]), job["state"], job["why"])
            for job in view["jobs"]
        ]
        print_table(("ID", "JOB", "TEAM", "TASKS WITH A CHECKPOINT", "STATE", "WHY"), rows)
    if not (view["nodes"] or view["jobs"] or view["errors"]):
        print("Nothing to recover: no node has another installation's tags, and no job is lost.")
    if any(node["state"] == "not ours" for node in view["nodes"]):
        note("This store has no job of those marked `not ours`. To delete them: --installation ID.")
    return _report(view["errors"])


def _report(errors: dict[str, str]) -> int:
    """Print the errors, and return the exit code."""
    for what, error in errors.items():
        note(plain(f"error: {what}: {error}"))
    return 1 if errors else 0
