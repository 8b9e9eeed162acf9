"""This module finds a token's caller. It asks the database each time, so revoking acts at once."""

import hmac
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from burstlane.db import tokens
from burstlane.db.database import Database
from burstlane.db.tokens import Kind, Token, TokenGrant
from burstlane.model.api.workloads import timestamp
from burstlane.model.config.config import Config
from burstlane.model.roles import EVERY_TEAM, ROOT, Caller, NotSignedInError
from burstlane.model.wire import gateway
from burstlane.model.wire.gateway import token_digest

# Secret scanners, and people, can tell what it is.
_PREFIX = "blt_"
# A person's schedules outlast their sign-in by this long, which is also how long its row is kept.
_ABSENCE_S = 7 * 86400
BEARER_KINDS: tuple[Kind, ...] = ("token", "login")
HOW_TO_SIGN_IN = "Run `burstlane login`, or set BURSTLANE_TOKEN to a token from an admin."


class EndedError(NotSignedInError):
    """The token was once valid, but has expired or been revoked."""

    def __init__(self, token: Token, what_happened: str) -> None:
        noun = "token" if token.kind == "token" else "sign-in"
        super().__init__(f"This {noun} {what_happened}. {HOW_TO_SIGN_IN}")
        self.actor = token.actor


class Identities:
    """This turns tokens into callers with their roles."""

    def __init__(
        self,
        database: Database,
        root_token: str,
        config: Callable[[], Config],
        is_unchecked: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_unchecked` says that the tokens come from a backup, and some may be revoked."""
        self._is_unchecked = is_unchecked
        self._database, self._config = database, config
        self._root_digest = token_digest(root_token)
        self._root = Caller(ROOT, {EVERY_TEAM: "admin"}, digest=self._root_digest)

    def root(self, token: str) -> Caller | None:
        """Return the root caller if this is the root token. It works while the database is away."""
        return self._root if hmac.compare_digest(token_digest(token), self._root_digest) else None

    def identify(self, token: str, kinds: tuple[Kind, ...]) -> Caller:
        """Return the caller that a token of one of these kinds stands for, or raise an error."""
        if token.startswith(_PREFIX):
            with self._database.reading() as connection:
                found = tokens.find(connection, token_digest(token))
                if found and found.kind in kinds:
                    return self.caller_of(connection, found)
        raise NotSignedInError(f"This needs a valid token. {HOW_TO_SIGN_IN}")

    def caller_of(self, connection: Connection, token: Token) -> Caller:
        """Return a stored token's caller, if it and every token that it was made from are valid."""
        if self._is_unchecked():
            raise NotSignedInError(
                "The server was restored from a backup, and can't yet read in its store which "
                "tokens were revoked since. Until it can, only the root token works."
            )
        if token.revoked_at is not None:
            raise EndedError(token, f"was revoked at {timestamp(token.revoked_at)}")
        if token.expires_at <= time.time():
            raise EndedError(token, f"expired at {timestamp(token.expires_at)}")
        if token.parent is None:
            caller = self._granted(token)
        elif token.parent == self._root_digest:
            caller = self._root
        elif parent := tokens.find(connection, token.parent):
            caller = self.caller_of(connection, parent)
        else:
            raise EndedError(token, "ended with the token that it was made from")
        return replace(caller, digest=token.digest, expires_at=token.expires_at)

    def owner_of(self, actor: str, digest: str | None, now: float) -> Caller:
        """Return the owner of a schedule with their roles as they are now, or raise an error.

        A token's schedules end with it. A person's follow their newest sign-in.
        """
        if actor == ROOT:
            return self._root
        with self._database.reading() as connection:
            if actor.startswith("token:") and (token := tokens.find(connection, digest or "")):
                return self.caller_of(connection, token)
            newest = tokens.newest_sign_in(connection, actor, now - _ABSENCE_S)
        if newest is None:
            raise NotSignedInError(f"{actor} has no token, and no sign-in from the last 7 days.")
        return self._granted(newest)

    def callers(self) -> dict[str, gateway.GatewayCaller]:
        """Return which teams' services each token may call. Gateways keep it, so it has only
        digests.
        """
        with self._database.reading() as connection:
            live = tokens.live(connection, BEARER_KINDS, time.time())
        found = {self._root_digest: gateway.GatewayCaller(teams=None, expires=None)}
        for token in () if self._is_unchecked() else live:
            caller = self._granted(token)
            if calls := token.grant.get("calls"):
                key = gateway.CallingKey(
                    name=f"{token.name}:{token.id}",
                    team=calls["team"],
                    services=[name.lower() for name in calls["services"]],
                    per_minute=calls["per_minute"],
                )
                found[token.digest] = gateway.GatewayCaller(
                    teams=[], expires=token.expires_at, key=key
                )
            elif teams := sorted(team for team in caller.roles if caller.may(team, "member")):
                everywhere = caller.may(EVERY_TEAM, "member")
                found[token.digest] = gateway.GatewayCaller(
                    teams=None if everywhere else teams, expires=token.expires_at
                )
        return found

    def _granted(self, token: Token) -> Caller:
        """Return a token's caller. A person's roles follow the current config's groups."""
        grant, oidc = token.grant, self._config().oidc
        roles = grant.get("roles", {})
        if oidc and oidc.issuer == grant.get("issuer"):
            roles = oidc.roles_of(grant["groups"])
        return Caller(token.actor, roles, grant.get("component"))


def issue(
    connection: Connection,
    kind: Kind,
    name: str,
    grant: TokenGrant,
    *,
    by: str,
    lifetime_s: float,
    **links: Any,
) -> tuple[str, Token]:
    """Make a token, and return its secret, which is kept nowhere, with its record."""
    secret, short, now = _PREFIX + secrets.token_urlsafe(32), secrets.token_hex(4), time.time()
    actor = f"token:{name}:{short}" if kind == "token" else by
    token = Token(
        token_digest(secret), short, kind, name, actor, grant, by, now, now + lifetime_s, **links
    )
    tokens.add(connection, token)
    return secret, token
