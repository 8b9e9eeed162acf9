"""The `audit` command shows, verifies and exports the audit log, and traces a dataset."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from burstlane.cli.output import note, plain, print_json, print_table
from burstlane.client import InputError
from burstlane.client._api import Api, segment
from burstlane.model.api.books import AuditView, ResidencyView, VerdictView
from burstlane.model.audit_chain import KEPT_HEAD, Head, joined, parse_head, verify
from burstlane.model.errors import near_miss

_FILTERS = ("workload", "team", "action", "actor", "since", "until", "after")
_OPTIONS = {None: _FILTERS, "export": _FILTERS, "head": (), "verify": ("head",), "residency": ()}
_MAX_LINE = 64 * 2**20
# The rows that one request verifies: a few seconds' worth.
_STRETCH = 50_000
_USUAL_ACTIONS = (
    *("allocate", "release", "rent", "drain", "return", "sweep", "decide", "refuse", "transfer"),
    *("residency", "reload", "policy", "budget", "token", "secret", "close", "sign-in"),
    *("sign-out", "sign-in-refused", "submit", "cancel", "end", "warn", "alert", "configure"),
)


def audit_arguments(parser: ArgumentParser) -> None:
    """Add the options of all forms of `audit`. `_OPTIONS` says which form takes which."""
    parser.usage = "burstlane audit [export | head | verify [FILE] | residency DATASET] [options]"
    # Without this, an option between the two words would hide the second.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]
    add = parser.add_argument
    add(
        "what",
        nargs="?",
        choices=[*filter(None, _OPTIONS)],
        help="`export` prints the log as JSON lines, `head` prints its newest hash, `verify` "
        "checks it, and `residency` shows where a dataset has been (default: show the "
        "log)",
    )
    add(
        "value",
        nargs="?",
        metavar="FILE or DATASET",
        help="for `verify`, an exported file; for `residency`, a dataset",
    )
    add("--workload", metavar="NAME", help="show only the rows about the workloads of this name")
    add("--team", help="show only this team's rows")
    add("--action", help="show only this action, such as allocate, transfer, policy or sign-in")
    add("--actor", metavar="TEXT", help="show only the rows whose actor has this text in it")
    add("--since", metavar="YYYY-MM-DD", help="begin with this day, in the config's time zone")
    add("--until", metavar="YYYY-MM-DD", help="end with this day, in the config's time zone")
    add("--after", type=int, metavar="ID", help="show only the rows after the one with this id")
    add(
        "--head",
        help="for `verify`: a line that `audit head` printed earlier, which the log has to match",
    )


def audit(args: Namespace) -> int | None:
    form = f"audit {args.what or ''}".strip()
    for option in (*_FILTERS, "head"):
        if getattr(args, option) is not None and option not in _OPTIONS[args.what]:
            raise InputError(f"`{form}` takes no --{option}. Leave it out.")
    if args.value is not None and args.what not in ("verify", "residency"):
        raise InputError(f"`{form}` takes no name. To keep its output, add `> FILE`.")
    forms = {"export": _export, "head": _head, "verify": _verify, "residency": _residency}
    return forms.get(args.what, _show)(args)


def _rows(args: Namespace) -> Iterator[AuditView]:
    """Yield the rows that pass the filters, fetching them a page at a time."""
    api, filters = Api(), {name: getattr(args, name) for name in _FILTERS}
    if args.action not in (None, *_USUAL_ACTIONS) and not api.get(
        "/audit", action=args.action, limit=1
    ):
        hint = near_miss(args.action, _USUAL_ACTIONS)
        note(plain(f"warning: no row has the action {args.action[:80]!r}. {hint}"))
    while page := api.get("/audit", **filters):
        yield from page
        filters["after"] = page[-1]["id"]


def _show(args: Namespace) -> int | None:
    rows = list(_rows(args))
    if args.json:
        print_json(rows)
    else:
        keys = ("at", "action", "team", "actor", "region", "message")
        header = ("TIME", "ACTION", "TEAM", "ACTOR", "REGION", "WHAT")
        print_table(header, ([row.get(key) for key in keys] for row in rows))
    return None


def _export(args: Namespace) -> int | None:
    for row in _rows(args):
        print(json.dumps(row))
    return None


def _head(args: Namespace) -> int | None:
    reply = Api().get("/audit/head")
    print(json.dumps(reply) if args.json else reply["head"])
    return None


def _verify(args: Namespace) -> int | None:
    """Check the hash chain on the server or in an export. The exit code is 1 if it is broken."""
    kept = {} if args.head is None else {KEPT_HEAD: parse_head(args.head)}
    if args.value is None:
        verdict = joined(_stretches(kept.get(KEPT_HEAD)))
    else:
        verdict = verify(_exported(Path(args.value)), kept)
    if args.json:
        print_json(verdict)
    elif verdict["intact"]:
        print(f"The log is intact: {verdict['rows']:,} rows. Its head is {verdict['head']}")
        if not kept:
            print("Only a head that was kept elsewhere (--head) rules out a rewritten ending.")
    else:
        print("The log has been changed:", *map(plain, verdict["problems"]), sep="\n  ")
    return int(not verdict["intact"])


def _stretches(kept: Head | None) -> Iterator[VerdictView]:
    """Yield the server's verdict on each stretch of the log in turn."""
    api, after = Api(), None
    while True:
        yield (verdict := api.get("/audit/verify", head=kept, after=after, limit=_STRETCH))
        if verdict["rows"] < _STRETCH:
            return
        after = verdict["head"].partition(":")[0]


def _exported(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a file that `audit export` wrote."""
    try:
        with file.open("rb") as stream:
            # PowerShell's `>` writes UTF-16.
            text = TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "replace")
            rows = 0
            for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
                if line.strip():
                    rows += 1
                    yield _row(line, f"{file}, line {number}")
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}. Name an export.") from None
    if not rows:
        raise InputError(f"{file} is empty. Write it with `burstlane audit export > FILE`.")


def _row(line: str, where: str) -> dict[str, Any]:
    """Parse one line of an export. `where` names the line in an error."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Another reader might show the first of two values, and we would have checked the last.
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError
        return found

    try:
        row: dict[str, Any] = json.loads(line, object_pairs_hook=once_each)
        if type(row["id"]) is int and type(row["hash"]) is type(row["previous"]) is str:
            return row
    except (ValueError, TypeError, LookupError, RecursionError):
        pass
    raise InputError(f"{where} is not a whole row. Give the file as `audit export` wrote it.")


def _residency(args: Namespace) -> int | None:
    """Print every place where a dataset has been, and what has to be removed."""
    if not args.value:
        raise InputError("Name the dataset: `burstlane audit residency DATASET`.")
    found: ResidencyView = Api().get(f"/audit/residency/{segment(args.value)}")
    if args.json:
        print_json(found)
        return None
    print(plain(f"{found['dataset']} is {found['tier'] or 'no longer in the config'}."))
    if not (places := found["places"]):
        print("It has no listed copy, and no workload has read it.")
        return None
    print_table(
        ("DATASET", "AS", "WHERE", "REGION", "COUNTRY", "TEAM", "FIRST", "LAST", "TIER"),
        (
            (
                *(
                    place["dataset"],
                    place["form"],
                    " ".join(filter(None, (place["pool"], place["path"]))),
                ),
                *(place["region"], place["country"], place["team"]),
                *(moment and f"{moment[:19]}Z" for moment in (place["first"], place["last"])),
                (
                    "REMOVE: outside"
                    if place["remove"]
                    else "inside"
                    if place["inside"]
                    else "outside"
                )
                + f" {place['tier'] or 'any tier'}",
            )
            for place in places
        ),
    )
    for place in (place for place in places if place["remove"]):
        print(plain(f"Remove {place['remove']}."))
    return None
