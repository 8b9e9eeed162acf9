"""Who pays for a piece of work, and the limits that bind them."""

from typing import NamedTuple

from burstlane.model.config.config import Config
from burstlane.model.config.teams import Team
from burstlane.model.events import Submission
from burstlane.model.money import to_micros
from burstlane.policy.eligibility.traits import traits_of

# Stands for the whole installation. No team can have this name.
EVERYONE = "*"
# Stands for the month of a limit that never starts afresh.
EVER = "ever"


class Payer(NamedTuple):
    team: str
    serves: bool = False
    # A workload and its `max_cost`.
    capped: tuple[str, int] | None = None


class BudgetScope(NamedTuple):
    """Spending that is counted together: a team's or everyone's, or one workload's."""

    team: str
    jobs_only: bool = False  # everything but services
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
    return {**config.teams, EVERYONE: config}


def budgets_in(config: Config) -> list[Limit]:
    """Every monthly budget, the ones that only raise alerts included."""
    return [
        Limit(BudgetScope(name), to_micros(it.budget))
        for name, it in budget_holders(config).items()
        if it.budget is not None
    ]


def limits_of(config: Config, payer: Payer) -> tuple[Limit, ...]:
    """Those that are enforced."""
    if payer.team not in config.team_names:
        return (
            Limit(BudgetScope(payer.team), 0),
        )  # A team that has left the config may spend nothing.
    limits = []
    if payer.capped:
        limits.append(Limit(BudgetScope(payer.team, workload=payer.capped[0]), payer.capped[1]))
    team = config.teams.get(payer.team)
    for name, it in ((payer.team, None if team and team.alerts_only else team), (EVERYONE, config)):
        if it is None or it.budget is None:
            continue
        limits.append(Limit(BudgetScope(name), to_micros(it.budget)))
        if it.kept_for_services and not payer.serves:
            limits.append(
                Limit(BudgetScope(name, True), to_micros(it.budget - it.kept_for_services))
            )
    return tuple(limits)


def tenant_of(config: Config, payer: Payer) -> str:
    """Work shares a rented node only with work that is bound by the same limits."""
    if payer.capped:
        return f"#{payer.capped[0]}"
    if not payer.serves:
        return payer.team
    team = config.teams.get(payer.team)
    apart = config.kept_for_services or (team and team.kept_for_services)
    return f"{payer.team}:services" if apart else payer.team


def rented_capacity_key(config: Config, payer: Payer, offer_key: str) -> tuple[str, str]:
    """Return the key of the rented nodes of one offer that this payer's work may share."""
    return tenant_of(config, payer), offer_key


def lease_alert_key(scope: BudgetScope, month: str) -> str:
    return f"lease/{scope.name}/{EVER if scope.workload else month}"
