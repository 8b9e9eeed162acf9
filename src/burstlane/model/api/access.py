"""What the API answers about callers, tokens and secrets."""

from typing_extensions import TypedDict


class SessionView(TypedDict):
    actor: str
    roles: dict[str, str]  # by team; `*` is all of them
    expires: str | None
    teams: list[str]  # those that the caller may see
    csrf_token: str | None  # only for a browser


class TokenView(TypedDict):
    id: str
    name: str
    kind: str  # token, login or session
    actor: str
    roles: dict[str, str]
    component: str | None
    created_by: str
    created: str | None
    expires: str | None


class NewTokenView(TokenView):
    token: str


class LinkView(TypedDict):
    url: str
    path: str  # the same, for a caller that knows the server by another address
    expires: str | None


class SecretView(TypedDict):
    team: str
    name: str
    set_by: str
    set: str | None
