"""This module checks the audit log's hash chain, in the database and in an exported file alike."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from burstlane.model.api.books import VerdictView
from burstlane.model.errors import InputError

GENESIS = "0" * 64
KEPT_HEAD = "the head that you kept"
_MAX_PROBLEMS = 20


class Head(NamedTuple):
    """A head is a row count and a hash that together vouch for the log's first `rows` rows."""

    rows: int
    hash: str

    def __str__(self) -> str:
        return f"{self.rows}:{self.hash}"


def parse_head(text: str) -> Head:
    found = re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})", text.strip().lower())
    if not found:
        raise InputError(
            f"{text[:90]!r} is not a head. Give the whole line that `burstlane audit head` printed."
        )
    return Head(int(found[1]), found[2])


def hash_of(row: Mapping[str, Any]) -> str:
    """Hash every key of a row but `hash`. That includes `previous`, and so every earlier row."""
    covered = {key: value for key, value in row.items() if key != "hash"}
    text = json.dumps(covered, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def verify(
    rows: Iterable[Mapping[str, Any]],
    heads: Mapping[str, Head],
    after: Head | None = None,
    limit: int | None = None,
) -> VerdictView:
    """Check that the rows form an unbroken chain that agrees with each of `heads`.

    The key of a head is the words that name it in a problem. A long log is checked in stretches:
    `after` is where the last one ended, and a stretch of `limit` rows is not the end of the log.
    Each head is judged in the stretch that it lies in.
    """
    problems: list[str] = []
    last, count = after or Head(0, GENESIS), 0
    wanted = {head.rows for head in heads.values()}
    seen = {0: GENESIS}
    for row in rows:
        count += 1
        if len(problems) < _MAX_PROBLEMS:
            problems += _problems_of(row, last)
        last = Head(row["id"], row["hash"])
        if last.rows in wanted:
            seen[last.rows] = last.hash
    for name, head in heads.items():
        if (after and head.rows <= after.rows) or (count == limit and head.rows > last.rows):
            continue
        if head.rows > last.rows:
            cut = _span(last.rows + 1, head.rows)
            problems.append(f"{cut} cut off: {name} is at row {head.rows}")
        elif seen.get(head.rows) != head.hash:
            problems.append(f"the log up to row {head.rows} is not the one that {name} vouches for")
    return VerdictView(intact=not problems, rows=count, head=str(last), problems=problems)


def joined(stretches: Iterable[VerdictView]) -> VerdictView:
    """Combine the verdicts on consecutive stretches into one for the whole log."""
    whole = VerdictView(intact=True, rows=0, head=str(Head(0, GENESIS)), problems=[])
    for stretch in stretches:
        problems = [*whole["problems"][:_MAX_PROBLEMS], *stretch["problems"]]
        rows = whole["rows"] + stretch["rows"]
        whole = VerdictView(intact=not problems, rows=rows, head=stretch["head"], problems=problems)
    return whole


def _problems_of(row: Mapping[str, Any], before: Head) -> list[str]:
    """Return what is wrong with a row, given the head of the log before it."""
    problems, number = [], row["id"]
    if number <= before.rows:
        problems.append(f"row {number} is out of order, after row {before.rows}")
    elif number > before.rows + 1:
        problems.append(f"{_span(before.rows + 1, number - 1)} removed")
    elif row["previous"] != before.hash:
        problems.append(f"row {number} does not follow from row {before.rows}: one was rewritten")
    if hash_of(row) != row["hash"]:
        problems.append(f"row {number} was edited")
    return problems


def _span(first: int, last: int) -> str:
    return f"row {first} was" if first == last else f"rows {first} to {last} were"
