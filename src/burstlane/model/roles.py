"""This module says who is calling the API, and what their roles allow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from burstlane.model.errors import BurstlaneError

Role = Literal["viewer", "member", "admin"]
# Each may do all that those before it may.
ROLES: tuple[Role, ...] = ("viewer", "member", "admin")
# In place of a team's name, this stands for all teams and for the installation itself.
EVERY_TEAM = "*"
# Programs of the installation that run on their own, and get tokens of their own.
COMPONENTS = ("gateway", "bridge")
ROOT = "root"


class ForbiddenError(BurstlaneError):
    """The caller is known, and their role does not allow this."""


class NotSignedInError(BurstlaneError):
    """The caller has no credential that is good here."""


@dataclass(frozen=True, slots=True)
class Caller:
    """A caller is a person or a program whose credential has been checked."""

    actor: str  # as the audit log names them
    roles: Mapping[str, Role] = field(default_factory=dict)  # by team
    component: str | None = None
    digest: str | None = None  # of the token that they called with
    expires_at: float | None = None
    unix_user: str | None = None  # if MUNGE vouches for them, in place of a token

    @property
    def teams(self) -> frozenset[str] | None:
        """Return the teams whose work the caller may see, or None for all teams."""
        return None if EVERY_TEAM in self.roles else frozenset(self.roles)

    @property
    def is_admin(self) -> bool:
        """Return whether the caller is an admin of the whole installation."""
        return self.may(EVERY_TEAM, "admin")

    def may(self, team: str | None, role: Role = "viewer") -> bool:
        """Return whether the caller has at least `role` in `team`. None is the installation."""
        return allows(self.roles, team or EVERY_TEAM, role)

    def require(self, team: str | None, role: Role) -> None:
        """Raise `ForbiddenError` unless the caller has at least `role` in `team`."""
        if not self.may(team, role):
            where = "the installation" if team in (None, EVERY_TEAM) else f"team {team}"
            raise ForbiddenError(
                f"This needs the role {role} in {where}, and {self.actor} has "
                f"{describe_roles(self.roles)}. Ask an admin of {where}."
            )


def allows(roles: Mapping[str, Role], team: str, role: Role) -> bool:
    """Return whether `roles` give at least `role` in `team`, by name or through `*`."""
    enough = ROLES[ROLES.index(role) :]
    return roles.get(team) in enough or roles.get(EVERY_TEAM) in enough


def describe_roles(roles: Mapping[str, str]) -> str:
    parts = [
        f"{role} in {'every team' if team == EVERY_TEAM else team}"
        for team, role in sorted(roles.items())
    ]
    return ", ".join(parts) or "no role"
