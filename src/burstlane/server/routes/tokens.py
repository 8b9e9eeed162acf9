"""Making, listing and revoking tokens."""

import time
from typing import Annotated, Literal

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection

from burstlane.db import tokens
from burstlane.db.books.audit_log import record
from burstlane.db.tokens import Token, TokenGrant
from burstlane.model.api.access import NewTokenView, TokenView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError, NotFoundError, near_miss
from burstlane.model.roles import EVERY_TEAM, Caller, NotSignedInError, Role, describe_roles
from burstlane.model.yaml.fields import Name
from burstlane.server.auth.identities import issue
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import TeamAdmin, Viewer

router = APIRouter(prefix="/tokens")

_DAY_S = 86400


class TokenWish(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    roles: dict[str, Role] = Field({}, max_length=1000, description="By team; `*` is all of them.")
    component: Literal["gateway", "bridge"] | None = Field(None, description="In place of roles.")
    lifetime_s: float = Field(90 * _DAY_S, ge=1, le=366 * _DAY_S)


@router.post("")
def create_token(here: CurrentInstallation, caller: TeamAdmin, wish: TokenWish) -> NewTokenView:
    """For teams that the caller is an admin of. The token is shown this once."""
    if bool(wish.roles) == bool(wish.component):
        raise InputError("A token is either for teams or for a component. Name one of the two.")
    for team in wish.roles or [EVERY_TEAM]:
        require_team(here, caller, team, "admin")
    grant = TokenGrant(component=wish.component) if wish.component else TokenGrant(roles=wish.roles)
    with here.database.writing() as connection:
        secret, token = issue(
            connection, "token", wish.name, grant, by=caller.actor, lifetime_s=wish.lifetime_s
        )
        view = token_view(token, Caller(token.actor, wish.roles, wish.component))
        allowed = f"for the {wish.component}" if wish.component else describe_roles(wish.roles)
        _audit(connection, caller, view, f"made: {allowed}, until {view['expires']}")
    return NewTokenView(**view, token=secret)


@router.get("")
def list_tokens(here: CurrentInstallation, caller: Viewer) -> list[TokenView]:
    """The caller's own, and those that reach no further than the teams that they run."""
    with here.database.reading() as connection:
        return list(_in_reach(here, connection, caller).values())


@router.delete("/{token}")
def revoke_tokens(
    here: CurrentInstallation, caller: Viewer, token: Annotated[str, Path(max_length=300)]
) -> list[TokenView]:
    """By id or SHA-256, or all of that name. A person's sign-ins are named after them."""
    with here.database.writing() as connection:
        views = _in_reach(here, connection, caller).items()
        found = {digest: it for digest, it in views if token in (it["id"], digest)}
        found = found or {digest: it for digest, it in views if it["name"] == token}
        if not found:
            raise NotFoundError(
                f"You may revoke no token {token[:80]!r}. `burstlane token list` shows those that "
                "you may."
            )
        for digest in found:
            tokens.revoke(connection, digest, time.time())
        for view in found.values():
            _audit(connection, caller, view, "revoked")
    here.revocations.update()
    return list(found.values())


def require_team(here: Installation, caller: Caller, team: str, role: Role) -> None:
    caller.require(team[:80], role)
    known = here.fleet.config.team_names
    if team != EVERY_TEAM and team not in known:
        raise InputError(
            f"There is no team {team[:80]!r}. {near_miss(team, filter(caller.may, known))}"
        )


def token_view(token: Token, holder: Caller) -> TokenView:
    return TokenView(
        id=token.id,
        name=token.name,
        kind=token.kind,
        actor=token.actor,
        roles=dict(holder.roles),
        component=holder.component,
        created_by=token.created_by,
        created=timestamp(token.created_at),
        expires=timestamp(token.expires_at),
    )


def _in_reach(here: Installation, connection: Connection, caller: Caller) -> dict[str, TokenView]:
    found = {}
    for token in tokens.live(connection, ("token", "login", "session"), time.time()):
        try:
            holder = here.identities.caller_of(connection, token)
        except NotSignedInError:
            continue
        teams = holder.roles or [EVERY_TEAM]
        if token.actor == caller.actor or all(caller.may(team, "admin") for team in teams):
            found[token.digest] = token_view(token, holder)
    return found


def _audit(connection: Connection, caller: Caller, view: TokenView, what: str) -> None:
    teams = list(view["roles"])
    team = teams[0] if len(teams) == 1 and teams != [EVERY_TEAM] else None
    message = f"{view['kind']} {view['name']} ({view['id']}) {what}"
    record(connection, "token", message, actor=caller.actor, team=team, details=dict(view))
