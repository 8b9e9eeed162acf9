"""These routes make, list and revoke tokens."""

import time
from typing import Annotated, Literal

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from sqlalchemy import Connection

from burstlane.db import tokens
from burstlane.db.books.audit_log import record
from burstlane.db.tokens import Token, TokenGrant
from burstlane.model.api.access import CallsView, NewTokenView, TokenView, describe_calls
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError, NotFoundError, near_miss
from burstlane.model.roles import EVERY_TEAM, Caller, NotSignedInError, Role, describe_roles
from burstlane.model.yaml.fields import Name, Text, checked_name
from burstlane.server.auth.identities import issue
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import TeamAdmin, Viewer

router = APIRouter(prefix="/tokens")

_DAY_S = 86400
# It is checked later than other names, so that a model's name can be told from a mistyped one.
_ServiceName = Annotated[Text, WithJsonSchema({"type": ["string", "number"]})]


class CallsRequest(BaseModel):
    """This asks that a token may call these services of a team, and do nothing else."""

    model_config = ConfigDict(extra="forbid")

    team: str = Field(max_length=200)
    services: list[_ServiceName] = Field(min_length=1, max_length=100)
    per_minute: float | None = Field(None, ge=0.001, le=10**7, description="The most requests.")


class TokenRequest(BaseModel):
    """This asks for a token with roles in teams, a calling key, or a token for a component."""

    model_config = ConfigDict(extra="forbid")

    name: Name
    roles: dict[str, Role] = Field({}, max_length=1000, description="By team; `*` is all of them.")
    component: Literal["gateway", "bridge"] | None = Field(None, description="In place of roles.")
    calls: CallsRequest | None = Field(None, description="In place of roles: a calling key.")
    lifetime_s: float = Field(90 * _DAY_S, ge=1, le=366 * _DAY_S)


@router.post("")
def create_token(
    installation: CurrentInstallation, caller: TeamAdmin, body: TokenRequest
) -> NewTokenView:
    """Make a token for teams that the caller is an admin of. It is shown only this once."""
    if sum(map(bool, (body.roles, body.component, body.calls))) != 1:
        raise InputError("A token is either for teams, for a component or for calls. Name one.")
    for team in [body.calls.team] if body.calls else body.roles or [EVERY_TEAM]:
        require_team(installation, caller, team, "admin")
    if calls := body.calls:
        if calls.team == EVERY_TEAM:
            raise InputError("A calling key is for the services of one team. Name it.")
        services = _service_names(installation, calls)
        grant = TokenGrant(
            calls=CallsView(team=calls.team, services=services, per_minute=calls.per_minute)
        )
        allowed = describe_calls(grant["calls"])
    elif body.component:
        grant, allowed = TokenGrant(component=body.component), f"for the {body.component}"
    else:
        grant, allowed = TokenGrant(roles=body.roles), describe_roles(body.roles)
    with installation.database.writing() as connection:
        secret, token = issue(
            connection, "token", body.name, grant, by=caller.actor, lifetime_s=body.lifetime_s
        )
        view = token_view(token, Caller(token.actor, body.roles, body.component))
        _audit(connection, caller, view, f"made: {allowed}, until {view['expires']}")
    return NewTokenView(**view, token=secret)


def _service_names(installation: Installation, calls: CallsRequest) -> list[str]:
    """Return the services that a key is for. They need not exist, but a model's name won't do."""
    routes = [entry["route"] for entry in installation.gateways.routes().values()]
    own = [route for route in routes if route["team"] == calls.team]
    owners = {model: route["name"] for route in own for model in route.get("models", ())}
    known = {route["name"].lower() for route in own}
    for name in calls.services:
        if name in owners and name.lower() not in known:
            raise InputError(f"{name!r} is a model. A key names its service, {owners[name]!r}.")
    return sorted({checked_name(name) for name in calls.services})


@router.get("")
def list_tokens(installation: CurrentInstallation, caller: Viewer) -> list[TokenView]:
    """List the caller's own tokens, and those whose teams the caller is an admin of."""
    with installation.database.reading() as connection:
        return list(_in_reach(installation, connection, caller).values())


@router.delete("/{token}")
def revoke_tokens(
    installation: CurrentInstallation, caller: Viewer, token: Annotated[str, Path(max_length=300)]
) -> list[TokenView]:
    """Revoke a token by its id or SHA-256, or all of that name. Sign-ins have the person's name."""
    with installation.database.writing() as connection:
        views = _in_reach(installation, connection, caller).items()
        found = {digest: view for digest, view in views if token in (view["id"], digest)}
        found = found or {digest: view for digest, view in views if view["name"] == token}
        if not found:
            raise NotFoundError(
                f"You may revoke no token {token[:80]!r}. `burstlane token list` shows those that "
                "you may."
            )
        for digest in found:
            tokens.revoke(connection, digest, time.time())
        for view in found.values():
            _audit(connection, caller, view, "revoked")
    installation.revocations.update()
    return list(found.values())


def require_team(installation: Installation, caller: Caller, team: str, role: Role) -> None:
    """Check that the caller has `role` in the team, and that the team exists."""
    caller.require(team[:80], role)
    known = installation.fleet.config.team_names
    if team != EVERY_TEAM and team not in known:
        raise InputError(
            f"There is no team {team[:80]!r}. {near_miss(team, filter(caller.may, known))}"
        )


def token_view(token: Token, holder: Caller) -> TokenView:
    """Describe a token with the roles that its holder has."""
    return TokenView(
        id=token.id,
        name=token.name,
        kind=token.kind,
        actor=token.actor,
        roles=dict(holder.roles),
        component=holder.component,
        calls=token.grant.get("calls"),
        created_by=token.created_by,
        created=timestamp(token.created_at),
        expires=timestamp(token.expires_at),
    )


def _in_reach(
    installation: Installation, connection: Connection, caller: Caller
) -> dict[str, TokenView]:
    """Return the live tokens that the caller may list and revoke, by digest."""
    found = {}
    for token in tokens.live(connection, ("token", "login", "session"), time.time()):
        try:
            holder = installation.identities.caller_of(connection, token)
        except NotSignedInError:
            continue
        view = token_view(token, holder)
        teams = _teams_of(view) or [EVERY_TEAM]
        if token.actor == caller.actor or all(caller.may(team, "admin") for team in teams):
            found[token.digest] = view
    return found


def _teams_of(view: TokenView) -> list[str]:
    return [view["calls"]["team"]] if view["calls"] else list(view["roles"])


def _audit(connection: Connection, caller: Caller, view: TokenView, what: str) -> None:
    teams = _teams_of(view)
    team = teams[0] if len(teams) == 1 and teams != [EVERY_TEAM] else None
    message = f"{view['kind']} {view['name']} ({view['id']}) {what}"
    record(connection, "token", message, actor=caller.actor, team=team, details=dict(view))
