"""This module stores tokens, of which only digests are kept."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict, get_args

from sqlalchemy import Connection, delete, func, insert, select, update

from burstlane.db import tables
from burstlane.model.api.access import CallsView
from burstlane.model.errors import InputError
from burstlane.model.roles import Role

# An admin makes a `token`. A `login` is a command line's sign-in and a `session` is a browser's.
# A `code` is traded once for a login, and a `link` for a session.
Kind = Literal["token", "login", "session", "code", "link"]
KINDS: tuple[Kind, ...] = get_args(Kind)
MAX_LIVE = 1000  # that one actor has made
# An ended token is kept for a while, so that its holder can be told what became of it.
_KEPT_S = 7 * 86400

_TABLE = tables.tokens
_ROWS = _TABLE.c


class TokenGrant(TypedDict, total=False):
    """A grant says what a token may do. It is empty for a token that stands for its parent."""

    roles: dict[str, Role]
    component: str
    calls: CallsView  # A calling key has this, and no roles.
    # A person's roles follow from these at each request, so a change to the config acts at once.
    issuer: str
    groups: list[str]


@dataclass(frozen=True)
class Token:
    """This is a token's row. The token itself is not stored, only its digest."""

    digest: str
    id: str
    kind: Kind
    name: str
    actor: str
    grant: TokenGrant
    created_by: str
    created_at: float
    expires_at: float
    revoked_at: float | None = None
    parent: str | None = None
    challenge: str | None = None


def add(connection: Connection, token: Token) -> None:
    """Store a token, and delete long expired ones. Raises InputError if its maker has too many."""
    now = token.created_at
    connection.execute(delete(_TABLE).where(_ROWS.expires_at < now - _KEPT_S))
    made = select(func.count()).where(_ROWS.created_by == token.created_by, *_live(now))
    if connection.execute(made).scalar_one() >= MAX_LIVE:
        raise InputError(
            f"{token.created_by} has {MAX_LIVE:,} tokens and sign-ins, which is the limit. "
            "End some with `burstlane token revoke`."
        )
    connection.execute(insert(_TABLE), asdict(token) | {"grant": json.dumps(token.grant)})


def find(connection: Connection, digest: str) -> Token | None:
    row = connection.execute(select(_TABLE).where(_ROWS.digest == digest)).first()
    return _token(row) if row else None


def take(connection: Connection, digest: str, kind: Kind, now: float) -> Token | None:
    """Delete a live one-time token and return it.

    Of any number of callers that race for it, on any number of servers, one gets it.
    """
    statement = delete(_TABLE).where(_ROWS.digest == digest, _ROWS.kind == kind, *_live(now))
    row = connection.execute(statement.returning(*_ROWS)).first()
    return _token(row) if row else None


def live(connection: Connection, kinds: Collection[Kind], now: float) -> list[Token]:
    query = select(_TABLE).where(_ROWS.kind.in_(kinds), *_live(now))
    return [_token(row) for row in connection.execute(query.order_by(_ROWS.created_at))]


def newest_sign_in(connection: Connection, actor: str, live_at: float) -> Token | None:
    """Return the person's last sign-in that was not revoked, and had not expired by `live_at`."""
    own = (_ROWS.actor == actor, _ROWS.kind.in_(("login", "session")), _ROWS.parent.is_(None))
    query = select(_TABLE).where(*own, *_live(live_at)).order_by(_ROWS.created_at.desc())
    row = connection.execute(query.limit(1)).first()
    return _token(row) if row else None


def revoke(connection: Connection, digest: str, now: float) -> None:
    """Revoke a token, and the tokens that stand for it."""
    family = (_ROWS.digest == digest) | (_ROWS.parent == digest)
    connection.execute(update(_TABLE).where(family, *_live(now)).values(revoked_at=now))


def revoked(connection: Connection, now: float) -> set[str]:
    """Return the digests of the tokens that were revoked and would otherwise still be good."""
    query = select(_ROWS.digest).where(_ROWS.revoked_at.is_not(None), _ROWS.expires_at > now)
    return set(connection.execute(query).scalars())


def _live(now: float) -> tuple[Any, ...]:
    return _ROWS.expires_at > now, _ROWS.revoked_at.is_(None)


def _token(row: Any) -> Token:
    return Token(**{**row._mapping, "grant": json.loads(row.grant)})
