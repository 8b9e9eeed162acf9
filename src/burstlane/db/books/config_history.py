"""This module works out what each load of the config changed, for the audit log."""

import hmac
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, select

from burstlane.db import tables
from burstlane.db.upserts import upsert
from burstlane.model.config.config import Config

# These keys' values may hold a credential, so only the fact that they changed is logged.
_HIDDEN = re.compile(r"env$|webhook|slack|password$|secret$|token$|command|url$|endpoint|^store$")
_BY_NAME = ("pools", "teams", "datasets", "tiers")
_MAX_SHOWN = 5

Settings = dict[str, dict[str, Any]]  # by subject, such as `teams.vision`; then by key


def replace_settings(connection: Connection, config: Config) -> tuple[Settings | None, Settings]:
    """Store the config's settings. Return the ones that the last load left, and the new ones."""
    secret = connection.execute(select(tables.installation.c.secret)).scalar_one()
    before = connection.execute(select(tables.settings.c.data)).scalar()
    after: Settings = {"installation": {}}
    for key, value in config.model_dump(mode="json", exclude_unset=True).items():
        if key in _BY_NAME:
            after |= {
                f"{key}.{name}": dict(_flat((), section, secret)) for name, section in value.items()
            }
        else:
            after["installation"] |= _flat((key,), value, secret)
    after["installation"]["currency"] = config.currency
    row = {"id": 1, "data": json.dumps(after)}
    connection.execute(upsert(tables.settings, connection.dialect.name), row)
    return before and json.loads(before), after


def changes(before: Settings, after: Settings, at: float) -> Iterator[dict[str, Any]]:
    """Yield an audit entry for each pool, team or other subject whose settings have changed."""
    for subject in sorted(before.keys() | after.keys()):
        old, new = before.get(subject), after.get(subject)
        if old == new:
            continue
        was, now = (defaultdict(lambda: None, settings or {}) for settings in (old, new))
        changed = {
            key: [was[key], now[key]] for key in sorted({*was, *now}) if was[key] != now[key]
        }
        words = [f"{key} {_short(a)} -> {_short(b)}" for key, (a, b) in changed.items()]
        words[_MAX_SHOWN:] = ["and more"] * (len(words) > _MAX_SHOWN)
        what = "added" if old is None else "removed" if new is None else ", ".join(words)
        section, _, name = subject.partition(".")
        yield {
            "at": at,
            "action": "policy",
            "message": f"{subject}: {what}",
            "actor": "config",
            "team": name if section == "teams" else None,
            "pool": name if section == "pools" else None,
            "details": {"subject": subject, "changed": changed},
        }


def _flat(path: tuple[str, ...], value: Any, secret: str) -> Iterator[tuple[str, Any]]:
    """Yield each setting under its dotted key. One that may hold a credential becomes a digest."""
    if path and value and _HIDDEN.search(path[-1]):
        text = json.dumps(value, sort_keys=True).encode()
        yield ".".join(path), f"hidden:{hmac.new(secret.encode(), text, 'sha256').hexdigest()[:8]}"
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat((*path, key), inner, secret)
    elif isinstance(value, list) and any(isinstance(element, dict) for element in value):
        for index, inner in enumerate(value):
            yield from _flat((*path, str(index)), inner, secret)
    elif value is not None:
        yield ".".join(path), value


def _short(value: Any) -> str:
    return "unset" if value is None else str(value)[:80]
