"""The config's `oidc` section: who signs people in, and what their groups allow."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from burstlane.model.errors import InputError
from burstlane.model.roles import ROLES, Role
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import PositiveDuration, Several, Text, Variable, choice


def protected_url(value: str) -> str:
    """One that secrets may be sent to."""
    found = re.fullmatch(r"(https?)://(\[[\da-f:]+\]|[\w.-]+)(:\d+)?(/[!-~]*)?", value, re.ASCII)
    if not found or len(value) > 1000:
        raise InputError(f"{value[:80]!r} is not a URL. Write one like https://login.example.com.")
    if found[1] == "http" and not is_loopback(found[2]):
        raise InputError(f"{value[:80]!r} is not on this machine, so it has to be https.")
    return value


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Oidc(Section):
    """Sign-in through an OpenID Connect provider."""

    issuer: Annotated[str, AfterValidator(protected_url)]
    client_id: Text
    client_secret: Variable | None = None
    """The name of the server's secret that holds it. Leave out for a public client."""
    url: Annotated[str, AfterValidator(protected_url)] | None = None
    """Where browsers reach the server. By default, where nodes do."""
    scopes: Several[Text] = Field(default=("email", "profile"), max_length=20)
    """Asked for beside `openid`."""
    user_claim: Text = "email"
    groups_claim: Text = "groups"
    """A dotted name reaches inside a claim, as in `realm_access.roles`."""
    groups: dict[Text, dict[Text, Annotated[Role, choice(*ROLES)]]] = Field(
        min_length=1, max_length=1000
    )
    """For each of the provider's groups, its role in each team. The team `*` is all of them."""
    session: Annotated[PositiveDuration, Field(le=30 * 86400)] = 12 * 3600
    """How long a sign-in lasts."""

    def roles_of(self, groups: Iterable[str]) -> dict[str, Role]:
        """The strongest that any of the groups has in each team."""
        roles: dict[str, Role] = {}
        for group in groups:
            for team, role in self.groups.get(group, {}).items():
                roles[team] = max(role, roles.get(team, role), key=ROLES.index)
        return roles
