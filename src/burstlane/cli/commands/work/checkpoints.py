"""`checkpoints ls`, `verify` and `export` read saved checkpoints. None of them changes any."""

import argparse
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from burstlane.checkpoint.errors import DamagedCheckpointError
from burstlane.checkpoint.format.layout import well_formed
from burstlane.checkpoint.readers import catalog
from burstlane.checkpoint.readers.catalog import Listed
from burstlane.checkpoint.readers.export import export
from burstlane.checkpoint.readers.reader import Reader
from burstlane.cli.output import note, print_json, print_table
from burstlane.client import Client, ServerAwayError
from burstlane.client._transport import own_home
from burstlane.model.errors import BurstlaneError, InputError, NotFoundError
from burstlane.model.keys import checkpoints_key
from burstlane.model.units import format_size
from burstlane.storage.backends.layered import Subfolder
from burstlane.storage.downloads import PRIVATE, Downloads, provenance_of
from burstlane.storage.locations import open_store
from burstlane.storage.store import Store


def checkpoints_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the three actions. The last of them, `export`, takes more options."""
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in {
        "ls": "list the checkpoints, newest first",
        "verify": "read every byte and compare it with its checksum",
        "export": "write a checkpoint as a safetensors file",
    }.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("source", help="a folder, a bucket's URL or a workload's name")
        action.add_argument(
            "--shard", type=int, default=0, help="which shard of the workload to read (default: 0)"
        )
        action.add_argument("--name", help="only the checkpoints of this name, such as fit-2")
        action.add_argument("--step", type=int, help="only the checkpoint of this step")
        action.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print the result as JSON",
        )
    action.add_argument(
        "output", type=Path, nargs="?", help="the file to write (default: step-N.safetensors)"
    )
    action.add_argument("--key", help="export only this part of the state, such as `model`")
    action.add_argument(
        "--rank",
        type=int,
        default=0,
        help="the rank to take values from that differ between ranks (default: 0)",
    )
    action.add_argument("--force", action="store_true", help="replace the output file if it exists")


def checkpoints(args: argparse.Namespace) -> int:
    """Select checkpoints by name and step, and list, verify or export them."""
    store = _store(args.source, args.shard)
    found = catalog.list_checkpoints(store)
    if args.name is not None:
        found = _named(found, args.name)
    if args.step is not None:
        steps = [str(listed.summary.step) for listed in found if listed.summary]
        found = [listed for listed in found if listed.summary and listed.summary.step == args.step]
        if not found:
            raise NotFoundError(
                f"There is no checkpoint of step {args.step} in {store.url}. "
                f"Steps kept: {', '.join(steps[:40]) or 'none'}."
            )
    if not found:
        nothing = f"There are no checkpoints in {store.url}. Give what was passed to Checkpointer."
        if args.action != "ls":
            raise NotFoundError(nothing)
        note(nothing)
    if args.action == "export":
        return _export(store, found[0], args)
    if args.action == "verify":
        found = catalog.verify(store, found)
    _show(found, verified=args.action == "verify", as_json=args.json)
    return int(args.action == "verify" and any(listed.problem for listed in found))


def _named(found: list[Listed], name: str) -> list[Listed]:
    """Return the checkpoints with this name. `-` stands for those that have none."""
    by_name: dict[str, list[Listed]] = {}
    for listed in found:
        if listed.summary:
            by_name.setdefault(listed.summary.name or "-", []).append(listed)
    if name not in by_name:
        raise NotFoundError(
            f"No checkpoint is named {name!r}. The names, with - for those that have none: "
            f"{', '.join(list(by_name)[:40]) or 'none'}."
        )
    return by_name[name]


def _store(source: str, shard: int) -> Store:
    """Open the store that `source` means: a URL, a workload's name or a folder."""
    if "://" in source:
        return open_store(source)
    folder = Path(source).expanduser()
    # A job's code often lies in a folder of the job's name, so being a folder settles nothing.
    if re.fullmatch(r"\w[\w.-]*", source) and not (folder / "fences").is_dir():
        try:
            return _workload_store(source, shard)
        except (NotFoundError, ServerAwayError) as error:
            if not folder.is_dir():
                raise NotFoundError(f"There is no folder {source!r}. {error}") from None
    if not folder.is_dir():
        raise NotFoundError(
            f"There is no folder {source!r}. Give a folder, a bucket's URL or a workload's name."
        )
    return open_store(folder)


def _workload_store(name: str, shard: int) -> Store:
    """Open the place where one shard of a workload has its checkpoints, in every store it used."""
    with Client() as client:
        workload, root = client.workload(name), client.server()["store"]
    if words := workload.get("expired", {}).get("checkpoints"):
        raise InputError(words)
    if not 0 <= shard < workload["tasks"]:
        raise InputError(f"{name} has no shard {shard}. Choose from 0 to {workload['tasks'] - 1}.")
    key = checkpoints_key(f"{workload['id']}.{shard}")
    store = open_store(f"{root}/{key}")
    if layered := _with_pools_stores({attempt["pool"] for attempt in workload["attempts"]}):
        store = Subfolder(layered, key)
    if os.environ.get("BURSTLANE_URL") and not store.list("fences"):
        raise InputError(
            f"The checkpoints of {name} are not on this machine. Run this where the server's store "
            f"is, or give the path of {key} in it."
        )
    if store.list("snapshots") and not store.list("data"):
        raise InputError(
            f"{name} saves files of its own, which burstlane keeps as they are. Fetch them with "
            f"`burstlane outputs {name}`: these commands are for burstlane.checkpoint's saves."
        )
    return store


def _with_pools_stores(pools: set[str]) -> Store | None:
    """Return the server's store layered with these pools' own, or None if they have none."""
    from burstlane.control.stores.pool_stores import Stores
    from burstlane.operations.config_file import read_config

    home = own_home()
    if not home.config_pointer.exists():
        return None  # No server has run here, so its pools are unknown.
    config = read_config(Path(home.config_pointer.read_text()))
    with_stores = [name for name, pool in config.pools.items() if name in pools and pool.store]
    if not with_stores:
        return None
    stores = Stores(config, home)
    stores.locate()
    return stores.across(with_stores)


def _show(found: list[Listed], verified: bool, as_json: bool) -> None:
    """Print the checkpoints as a table or as JSON."""
    rows = [_row(listed) | ({"ok": not listed.problem} if verified else {}) for listed in found]
    if as_json:
        print_json(rows)
    elif rows:
        named = any(row.get("name") for row in rows)
        headings = ["STEP", "SAVED", "ATTEMPT", "RANKS", "SIZE", "WRITTEN"]
        print_table(
            [*["NAME"] * named, *headings, "CHECK" if verified else ""],
            (
                [
                    *[row.get("name") or "-"] * named,
                    *(row.get(key) for key in ("step", "time", "attempt", "ranks")),
                    *(
                        format_size(row[key]) if key in row else None
                        for key in ("bytes", "written_bytes")
                    ),
                    f"damaged: {row['problem']}" if row["problem"] else "ok" * verified,
                ]
                for row in rows
            ),
        )


def _row(listed: Listed) -> dict[str, Any]:
    """Describe a checkpoint. One whose summary can't be read has only its sequence and problem."""
    row = {"step": None, "sequence": listed.sequence, "problem": listed.problem}
    if (summary := listed.summary) is None:
        return row
    return row | {
        "name": summary.name,
        "step": summary.step,
        "time": f"{datetime.fromtimestamp(summary.time, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "attempt": summary.attempt,
        "ranks": len(summary.parts),
        "bytes": summary.state_bytes,
        "written_bytes": summary.written_bytes,
    }


def _record_export(store: Store, output: Path) -> None:
    """Have the tiers of the workload whose checkpoints these are bind the exported file."""
    if not (task := re.search(r"/checkpoints/([0-9a-f]{12})\.\d+(/|$)", store.url)):
        return
    try:
        with Client() as client:
            provenance = provenance_of(client.workload(task[1]))
    except BurstlaneError:
        provenance = PRIVATE
        note(f"No server says which tiers bind {output}, so it is not sent with any job.")
    Downloads(own_home().path).record([output], provenance)


def _export(store: Store, listed: Listed, args: argparse.Namespace) -> int:
    """Write one checkpoint to a safetensors file."""
    advice = "`burstlane checkpoints verify` shows the good ones; choose one with --step."
    if listed.summary is None:
        raise DamagedCheckpointError(f"The newest checkpoint is damaged. {advice}")
    step = listed.summary.step
    output = args.output or Path(f"step-{step}.safetensors")
    if output.is_dir():
        output /= f"step-{step}.safetensors"
    if output.exists() and not (args.force and output.is_file()):
        raise InputError(f"{output} exists. Name another file, or pass --force to replace it.")
    if not output.parent.is_dir():
        raise InputError(f"There is no folder {output.parent}. Make it, or name another file.")
    try:
        with well_formed("The saved state"):
            names = export(Reader(store, listed.summary), output, args.key, args.rank)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"Step {step} is damaged. {error} {advice}") from None
    _record_export(store, output)
    size = output.stat().st_size
    if args.json:
        print_json({"step": step, "path": str(output), "tensors": len(names), "bytes": size})
    else:
        print(f"Wrote step {step} to {output}: {len(names)} tensors, {format_size(size)}.")
    return 0
