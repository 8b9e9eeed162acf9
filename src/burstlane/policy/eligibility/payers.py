"""Says who pays for a piece of work, and which budgets bind them."""

from typing import NamedTuple

from burstlane.model.config.config import Config
from burstlane.model.config.teams import Team
from burstlane.model.events import Submission
from burstlane.model.money import to_micros
from burstlane.policy.eligibility.traits import traits_of

# This stands for the whole installation. No team can have this name.
EVERYONE = "*"
# This stands for the month of a limit that never starts afresh.
EVER = "ever"


class Payer(NamedTuple):
    """Everything about a piece of work that decides which budgets it draws on."""

    team: str
    serves: bool = False
    """Whether it is a service, and so may use the part of a budget that is kept for services."""
    capped: tuple[str, int] | None = None
    """The workload's id and its `max_cost`, if it has one."""


class BudgetScope(NamedTuple):
    """The spending that is counted together: a team's, everyone's, or one workload's."""

    team: str
    jobs_only: bool = False  # Then it counts everything but services.
    workload: str | None = None

    @property
    def name(self) -> str:
        if self.workload:
            return f"#{self.workload}"
        return f"{self.team}:jobs" if self.jobs_only else self.team

    def includes(self, payer: Payer) -> bool:
        if self.workload:
            return payer.capped is not None and payer.capped[0] == self.workload
        return self.team in (payer.team, EVERYONE) and not (self.jobs_only and payer.serves)


class Limit(NamedTuple):
    """The most that may be spent within one scope, in millionths of the currency."""

    scope: BudgetScope
    amount: int

    def describe(self) -> str:
        scope = self.scope
        if scope.workload:
            return "its max_cost"
        whose = "the installation's" if scope.team == EVERYONE else f"team {scope.team}'s"
        return f"{whose} budget{' for jobs' if scope.jobs_only else ''}"


def payer_of(job: Submission) -> Payer:
    cap = job.spec.max_cost
    capped = None if cap is None else (job.id, to_micros(cap))
    return Payer(job.team, traits_of(job.spec).serves, capped)


def budget_holders(config: Config) -> dict[str, Team | Config]:
    """Return the settings that may hold a budget: each team's, and the installation's."""
    return {**config.teams, EVERYONE: config}


def budgets_in(config: Config) -> list[Limit]:
    """Return every monthly budget, including those that only raise alerts."""
    return [
        Limit(BudgetScope(name), to_micros(holder.budget))
        for name, holder in budget_holders(config).items()
        if holder.budget is not None
    ]


def limits_of(config: Config, payer: Payer) -> tuple[Limit, ...]:
    """Return the limits that are enforced on the payer: its `max_cost` and its budgets."""
    if payer.team not in config.team_names:
        # A team that has left the config may spend nothing.
        return (Limit(BudgetScope(payer.team), 0),)
    limits = []
    if payer.capped:
        limits.append(Limit(BudgetScope(payer.team, workload=payer.capped[0]), payer.capped[1]))
    team = config.teams.get(payer.team)
    for name, holder in (
        (payer.team, None if team and team.alerts_only else team),
        (EVERYONE, config),
    ):
        if holder is None or holder.budget is None:
            continue
        limits.append(Limit(BudgetScope(name), to_micros(holder.budget)))
        if holder.kept_for_services and not payer.serves:
            limits.append(
                Limit(BudgetScope(name, True), to_micros(holder.budget - holder.kept_for_services))
            )
    return tuple(limits)


def rented_capacity_key(config: Config, payer: Payer, offer_key: str) -> tuple[str, str]:
    """Return the key of the rented nodes of one offer that this payer's work may share.

    Work shares a node only with work that is bound by the same limits.
    """
    if payer.capped:
        return f"#{payer.capped[0]}", offer_key
    if payer.serves:
        team = config.teams.get(payer.team)
        if config.kept_for_services or (team and team.kept_for_services):
            return f"{payer.team}:services", offer_key
    return payer.team, offer_key


def lease_alert_key(scope: BudgetScope, month: str) -> str:
    """Return the key that lets the alert about a refused renewal be raised once a month."""
    return f"lease/{scope.name}/{EVER if scope.workload else month}"
