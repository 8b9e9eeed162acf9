"""The config's `oidc` section says who signs people in, and what their groups allow."""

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
    """Check that secrets may be sent to this URL: it uses HTTPS, or it is on this machine."""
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
    """People sign in through this OpenID Connect provider."""

    issuer: Annotated[str, AfterValidator(protected_url)]
    """This is the provider's issuer URL, exactly as the provider writes it. It has to be https,
    unless it is on this machine. For a private authority, start the server with REQUESTS_CA_BUNDLE.
    """
    client_id: Text
    """The provider knows burstlane by this client id."""
    client_secret: Variable | None = None
    """This names the server's secret that holds the client secret. Leave it out for a public
    client.
    """
    url: Annotated[str, AfterValidator(protected_url)] | None = None
    """Browsers reach the server at this URL. By default it is the URL that nodes use."""
    scopes: Several[Text] = Field(default=("email", "profile"), max_length=20)
    """These scopes are requested in addition to `openid`. Some providers send groups only with the
    scope `groups`.
    """
    user_claim: Text = "email"
    """This claim names the person. Choose one that people can't set themselves. An address that is
    marked unverified is refused.
    """
    groups_claim: Text = "groups"
    """This claim lists the person's groups. It is read from the ID token, or else from the userinfo
    endpoint. A dotted name reaches inside a claim, as in `realm_access.roles`.
    """
    groups: dict[Text, dict[Text, Annotated[Role, choice(*ROLES)]]] = Field(
        min_length=1, max_length=1000
    )
    """This gives each of the provider's groups its role in each team, where `*` stands for all
    teams. A person gets the strongest role that any of their groups has, and with none is refused.
    """
    session: Annotated[PositiveDuration, Field(le=30 * 86400)] = 12 * 3600
    """A sign-in lasts this long, and at most 30 days."""

    def roles_of(self, groups: Iterable[str]) -> dict[str, Role]:
        """Return the strongest role that any of the groups has in each team."""
        roles: dict[str, Role] = {}
        for group in groups:
            for team, role in self.groups.get(group, {}).items():
                roles[team] = max(role, roles.get(team, role), key=ROLES.index)
        return roles
