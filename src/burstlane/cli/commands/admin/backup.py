"""`backup` and `restore` save and load the database, and `resume` ends the pause after a
restore.
"""

import fcntl
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from burstlane.cli import embedded
from burstlane.cli.output import note, plain, print_json
from burstlane.client import Client
from burstlane.db import location
from burstlane.db.backup import BackupSummary, restore_backup, write_backup
from burstlane.db.database import DatabaseError
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError
from burstlane.storage.downloads import PRIVATE, Downloads


def backup_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the file to write, such as nightly.jsonl.gz")
    parser.add_argument("--replace", action="store_true", help="write over that file if it exists")


def backup(args: Namespace) -> None:
    """Write the database to a file, which is marked so that no job's code takes it along."""
    file: Path = args.file
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"Can't write a file at {file}. Name one in a folder that exists.")
    if file.exists() and not (args.replace and file.is_file()):
        raise InputError(f"{file} exists. Name another file, or add --replace.")
    home = embedded.own_home()
    if file.resolve().is_relative_to(home.path):
        raise InputError(f"{file} would be lost with {home.path}. Name a file outside it.")
    summary = write_backup(location.locate(home), file)
    Downloads(home.path).record([file], PRIVATE)
    if args.json:
        return print_json(_described(summary, file))
    print(f"Wrote {sum(summary.rows.values()):,} rows of {summary.database} to {file}.")
    note("Keep it private. The store's files and the key to the teams' secrets are not in it.")
    return None


def restore_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file that `burstlane backup` wrote")
    parser.add_argument("--replace", action="store_true", help="discard what the database holds")
    parser.add_argument(
        "--as-of",
        metavar="TIME",
        help="if the database had been rolled back, the time that it was taken back to (ISO 8601)",
    )


def restore(args: Namespace) -> None:
    """Load a backup into the database, holding the lock that keeps a server from starting."""
    home, as_of = embedded.own_home(), _moment(args.as_of) if args.as_of else None
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with home.lock.open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"A server is running in {home.path}. Run `burstlane down` first."
            ) from None
        target, had_file = location.wanted(home), home.database.exists()
        try:
            summary = restore_backup(target, args.file, replace=args.replace, as_of=as_of)
        except BaseException as error:
            if not had_file:
                home.database.unlink(missing_ok=True)
            elif isinstance(error, DatabaseError) and target == home.database:
                raise DatabaseError(f"{error} If it is damaged, move it away first.") from None
            raise
        location.remember(home, target)
        if isinstance(target, str) and had_file:
            aside = _move_away(home.database)
            note(f"This home now uses PostgreSQL. Its SQLite file is kept as {aside}.")
    if args.json:
        return print_json(_described(summary, args.file))
    print(
        f"Restored the backup of {timestamp(summary.taken_at)} into {summary.database}, paused.\n"
        "Start the server at its old address and with its old store, read "
        "`burstlane resume --dry-run`, then run `burstlane resume`."
    )
    return None


def resume_arguments(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group().add_argument
    choice(
        "--dry-run",
        action="store_true",
        help="show what has been compared with the records, but stay paused",
    )
    choice("--force", action="store_true", help="resume even if a cloud or the store can't be read")


def resume(args: Namespace) -> int:
    """Show what has been compared since the restore, and let the installation start work again."""
    client: Client = embedded.connect_or_start()
    before = client.recovery()
    view = client.resume(force=args.force) if before["paused"] and not args.dry_run else before
    refused = view["paused"] and not args.dry_run
    if args.json:
        print_json(view)
        return int(refused)
    if not before["paused"]:
        print("The installation is not paused.")
        return 0
    for look in view["looks"]:
        found = look["notes"] or ["nothing to report" if look["at"] else "not yet compared"]
        for line in [f"can't be read: {look['error']}"] if look["error"] else found:
            print(plain(f"{look['source']}: {line}"))
    if refused:
        note("error: it stays paused. Mend what can't be read, or go without it: add --force.")
    else:
        print(
            f"Paused, as of the backup of {view['backup_taken']}." if args.dry_run else "Resumed."
        )
    return int(refused)


def _moment(text: str) -> float:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        if moment.tzinfo and moment.year >= 2020:
            return moment.timestamp()
    raise InputError(f"--as-of {text[:40]!r} is not a time with a zone, like 2026-03-01T04:00Z.")


def _move_away(file: Path) -> Path:
    """Rename an SQLite database and its side files out of the way, and return the new path."""
    aside = file.with_name(f"{file.name}.moved-{time.strftime('%Y%m%dT%H%M%S')}")
    for suffix in ("-wal", "-shm", ""):
        if (part := Path(f"{file}{suffix}")).exists():
            part.rename(f"{aside}{suffix}")
    return aside


def _described(summary: BackupSummary, file: Path) -> dict[str, object]:
    about = {"file": str(file), "installation": summary.installation, "rows": summary.rows}
    return {**about, "taken": timestamp(summary.taken_at)}
