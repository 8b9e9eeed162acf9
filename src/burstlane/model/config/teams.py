"""The config's `teams` section gives each team its budget, quota and share."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from burstlane.model.yaml.documents import KeyProblem, Section, ShortSection
from burstlane.model.yaml.fields import Money, Name, PositiveDuration, Several, Text, choice

Mode = Annotated[Literal["enforce", "observe"], choice("enforce", "observe")]

_MAX_GPUS = 10_000_000


class Team(Section):
    """A team owns workloads, pays for them, and may have limits on spending and on GPUs."""

    budget: Money | None = None
    """The team may spend this much on rented capacity in a calendar month. By default there is no
    limit, and `0` forbids bursting.
    """
    kept_for_services: Money | None = None
    """This part of `budget` is kept for services, so jobs and workers may not spend it. Services
    may use the whole budget.
    """
    alerts_only: bool = False
    """If true, the team's budget raises alerts but stops nothing. The installation's budget still
    binds the team.
    """
    gpu_quota: int | None = Field(default=None, ge=0, le=_MAX_GPUS)
    """The team may hold this many GPUs at once, owned and rented together. By default there is no
    limit.
    """
    borrow: int = Field(default=0, ge=0, le=_MAX_GPUS)
    """The team's checkpointing jobs may also use up to this many GPUs of other teams'
    idle quota.
    """
    lend: int | None = Field(default=None, ge=0, le=_MAX_GPUS)
    """Other teams may borrow up to this many GPUs of this team's idle quota. By default they may
    borrow all of it.
    """
    share: float = Field(default=1, ge=0.001, le=1_000_000)
    """This is the team's weight in fair share. A team with twice the share is due twice the use."""
    max_priority: int = Field(default=0, ge=-1_000_000, le=1_000_000)
    """Against other teams' work, a workload's `priority` counts only up to this value."""
    default_tier: Name | None = None
    """This tier binds the team's workloads that have no `datasets` key. By default every tier in
    use binds them.
    """
    mode: Mode | None = None
    """This replaces the installation's `mode` for this team."""
    queues: Several[Text] = Field(default=(), max_length=1000)
    """The workers of the team's members may follow the queues at these URLs, and any that lie below
    them.
    """
    replica_urls: Several[Text] = Field(default=(), max_length=1000)
    """The team's members may give these URLs, and any that lie below them, as a service's
    `baseline`.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_kept_part(self.kept_for_services, self.budget)
        if self.alerts_only and self.budget is None:
            raise KeyProblem(("alerts_only",), "alerts need a `budget` to go by. Add one.")
        if self.alerts_only and self.kept_for_services:
            problem = "with `alerts_only` nothing is kept back. Remove one of the two."
            raise KeyProblem(("kept_for_services",), problem)
        for key in ("borrow", "lend"):
            if getattr(self, key) and self.gpu_quota is None:
                raise KeyProblem((key,), "this needs a `gpu_quota`. Add one; it may be 0.")
        return self

    def most_gpus(self, *, may_borrow: bool) -> int | None:
        """Return how many GPUs the team could hold at once if others lent enough, or None for
        any.
        """
        return None if self.gpu_quota is None else self.gpu_quota + self.borrow * may_borrow

    @property
    def most_lent(self) -> int:
        """Return how many GPUs of this team's quota other teams may borrow."""
        quota = self.gpu_quota or 0
        return quota if self.lend is None else min(self.lend, quota)


class FairShare(ShortSection):
    """Under fair share, the team that has lately used least for its `share` goes first."""

    bare_keys = ("enabled",)
    bare_types = (bool, str)
    bare_schema_types = ("boolean",)

    enabled: bool = True
    """If false, past use plays no part in the order of the queue."""
    half_life: PositiveDuration = 7 * 24 * 3600
    """Past use counts half after this long."""


def check_kept_part(kept: Money | None, budget: Money | None) -> None:
    """Check that the amount kept for services fits inside the budget."""
    if kept and (budget is None or kept > budget):
        problem = "this is a part of `budget`, so set a budget that is at least as large."
        raise KeyProblem(("kept_for_services",), problem)
