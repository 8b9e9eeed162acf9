"""These are the API's replies about callers, tokens and secrets."""

from typing_extensions import TypedDict


class SessionView(TypedDict):
    """This says who the caller is and which roles they have."""

    actor: str
    roles: dict[str, str]  # by team; `*` is all of them
    expires: str | None
    teams: list[str]  # those that the caller may see
    csrf_token: str | None  # only for a browser


class CallsView(TypedDict):
    """This says which of a team's services a calling key may call, and how often."""

    team: str
    services: list[str]
    per_minute: float | None


class TokenView(TypedDict):
    """This describes a token without revealing it."""

    id: str
    name: str
    kind: str  # token, login or session
    actor: str
    roles: dict[str, str]
    component: str | None
    calls: CallsView | None  # only for a calling key
    created_by: str
    created: str | None
    expires: str | None


class NewTokenView(TokenView):
    """This describes a token that was just made. Only this reply holds the token itself."""

    token: str


class LinkView(TypedDict):
    """This link signs a browser in to the dashboard."""

    url: str
    path: str  # the same, for a caller that knows the server by another address
    expires: str | None


class SecretView(TypedDict):
    """This describes a secret without revealing its value."""

    team: str
    name: str
    set_by: str
    set: str | None


def describe_calls(calls: CallsView) -> str:
    rate = f", {calls['per_minute']:,g} a minute" if calls["per_minute"] else ""
    return f"calls to {', '.join(calls['services'])} of {calls['team']}{rate}"
