"""Each route names its access rule, as the type of a parameter or among its `dependencies`.

The guard enforces the rule before the body is read. A route that names none is for admins alone.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from burstlane.db import expiries, queries
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.roles import (
    COMPONENTS,
    EVERY_TEAM,
    ROOT,
    Caller,
    ForbiddenError,
    Role,
    describe_roles,
)
from burstlane.policy.eligibility.permissions import may_read
from burstlane.policy.state.records import Workload
from burstlane.server.installation import CurrentInstallation


@dataclass(frozen=True)
class Rule:
    """A rule says who may call a route. As a FastAPI dependency it yields the checked caller."""

    name: str
    role: Role | None = None
    of_installation: bool = False  # or else the role in any one team will do
    scope: str | None = None  # for machines; it may hold the path's parameters
    cluster_users: bool = False  # whether MUNGE's word will do; the route keeps to their own jobs

    async def __call__(self, request: Request) -> Caller:
        if self not in request.state.rules:
            raise ForbiddenError("The guard does not know this route. Add it to `create_app`.")
        caller: Caller = request.state.caller
        return caller

    def check(self, caller: Caller, path_values: dict[str, str]) -> None:
        """Raise `ForbiddenError` unless the caller meets this rule."""
        if self.cluster_users and caller.unix_user:
            return
        if self.scope is not None:
            stands_in = caller.actor == ROOT and self.scope in COMPONENTS
            if caller.component != self.scope.format(**path_values) and not stands_in:
                raise ForbiddenError(f"This is for the installation's own {self.name} alone.")
        elif self.role and self.of_installation:
            caller.require(EVERY_TEAM, self.role)
        elif self.role and not any(caller.may(team, self.role) for team in caller.roles):
            raise ForbiddenError(
                f"This needs the role {self.role} in a team, and {caller.actor} has "
                f"{describe_roles(caller.roles)}. Ask your team's admin."
            )


OPEN = Rule("anyone")
FOR_ADMINS = Rule("admin", "admin", of_installation=True)

ANYONE = Depends(OPEN)
VIEWER = Depends(Rule("viewer", "viewer"))
MEMBER = Depends(Rule("member", "member"))
TEAM_ADMIN = Depends(Rule("team-admin", "admin"))
AUDITOR = Depends(Rule("auditor", "viewer", of_installation=True))
ADMIN = Depends(FOR_ADMINS)

# With these five the route itself keeps to the caller's teams, with `teams`, `may` or `require`.
Viewer = Annotated[Caller, VIEWER]
Member = Annotated[Caller, MEMBER]
TeamAdmin = Annotated[Caller, TEAM_ADMIN]
ViewerOrClusterUser = Annotated[Caller, Depends(Rule("viewer", "viewer", cluster_users=True))]
MemberOrClusterUser = Annotated[Caller, Depends(Rule("member", "member", cluster_users=True))]
Auditor = Annotated[Caller, AUDITOR]
Admin = Annotated[Caller, ADMIN]


def machine(scope: str) -> Any:
    """Return the rule for holders of `scoped_token(secret, scope)` or that component's token."""
    return Depends(Rule(scope.partition("/")[0], scope=scope))


def _seen(installation: CurrentInstallation, caller: Viewer, name: str) -> Workload:
    """Find a workload among those of the caller's teams, unless its record has expired."""
    with installation.reading() as connection:
        found = queries.find_workload(connection, name, among=caller.teams)
        if found.ended_at is not None:
            expiries.require(connection, found.job, "workloads")
        return found


def _own(installation: CurrentInstallation, caller: Member, name: str) -> Workload:
    """Find a workload of a team in which the caller is a member."""
    workload = _seen(installation, caller, name)
    caller.require(workload.job.team, "member")
    return workload


def _read(installation: CurrentInstallation, caller: Viewer, name: str) -> Workload:
    """Find a workload whose files the caller may read, given the datasets that it read."""
    workload = _seen(installation, caller, name)
    if dataset := closed_dataset(installation.fleet.config, caller, workload.job):
        raise ForbiddenError(
            f"{workload.job.name} read the dataset {dataset}, which is not open to your teams. Ask "
            "an admin to add one to the dataset's `teams`."
        )
    return workload


def closed_dataset(config: Config, caller: Caller, job: Submission) -> str | None:
    """Return a dataset that the job read, and that has since been closed to the caller's teams."""
    for dataset in (*(job.spec.datasets or ()), *job.inherited_datasets):
        if caller.teams and not any(may_read(config, team, dataset) for team in caller.teams):
            return dataset
    return None


# These give the workload that the path's `{name}` means. To the caller, other teams' do not exist.
SeenWorkload = Annotated[Workload, Depends(_seen)]
OwnWorkload = Annotated[Workload, Depends(_own)]
# This one is for routes that serve logs and files, which may hold what the workload read.
ReadWorkload = Annotated[Workload, Depends(_read)]


def rules_of(dependant: Dependant) -> set[Rule]:
    """Return every rule among a route's dependencies, however deep."""
    own = {dependant.call} if isinstance(dependant.call, Rule) else set()
    return own.union(*map(rules_of, dependant.dependencies))


def publish_rules(router: APIRouter) -> None:
    """Put every route and its rules in the OpenAPI description, which the tests walk."""
    for route in router.routes:
        if isinstance(route, APIRoute):
            names = sorted({rule.name for rule in rules_of(route.dependant)})
            route.include_in_schema = True
            route.openapi_extra = (route.openapi_extra or {}) | {"x-access": names}
