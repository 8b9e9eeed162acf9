"""The `teams` section of the config: budgets, quotas and shares."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from burstlane.model.yaml.documents import KeyProblem, Section, ShortSection
from burstlane.model.yaml.fields import Money, Name, PositiveDuration, Several, Text, choice

Mode = Annotated[Literal["enforce", "observe"], choice("enforce", "observe")]

_MAX_GPUS = 10_000_000


class Team(Section):
    budget: Money | None = None
    """Burst spend per calendar month."""
    kept_for_services: Money | None = None
    """The part of the budget that jobs and workers may not touch."""
    alerts_only: bool = False
    """Its budget raises alerts, and stops nothing."""
    gpu_quota: int | None = Field(default=None, ge=0, le=_MAX_GPUS)
    """GPUs held at once, at home and rented together."""
    borrow: int = Field(default=0, ge=0, le=_MAX_GPUS)
    """GPUs of other teams' idle quota that its checkpointing jobs may use as well."""
    lend: int | None = Field(default=None, ge=0, le=_MAX_GPUS)
    """The most of its own idle quota that others may borrow. By default, all of it."""
    share: float = Field(default=1, ge=0.001, le=1_000_000)
    """Its weight in fair share."""
    max_priority: int = Field(default=0, ge=-1_000_000, le=1_000_000)
    """How far its workloads' `priority` counts against other teams' work."""
    default_tier: Name | None = None
    """For workloads with no `datasets` key. By default the strictest in use."""
    mode: Mode | None = None
    """By default, the installation's."""
    queues: Several[Text] = Field(default=(), max_length=1000)
    """Queue URLs, or their beginnings up to a `/`, that its members' workers may follow."""
    replica_urls: Several[Text] = Field(default=(), max_length=1000)
    """Likewise, those that its members may give as a service's own baseline."""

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
        """What it could hold at once, if others lent enough."""
        return None if self.gpu_quota is None else self.gpu_quota + self.borrow * may_borrow

    @property
    def most_lent(self) -> int:
        quota = self.gpu_quota or 0
        return quota if self.lend is None else min(self.lend, quota)


class FairShare(ShortSection):
    """The team that has lately used least for its `share` goes first. `false` turns it off."""

    bare_keys = ("enabled",)
    bare_types = (bool, str)
    bare_schema_types = ("boolean",)

    enabled: bool = True
    half_life: PositiveDuration = 7 * 24 * 3600
    """After this long, past use counts half."""


def check_kept_part(kept: Money | None, budget: Money | None) -> None:
    if kept and (budget is None or kept > budget):
        problem = "this is a part of `budget`, so set a budget that is at least as large."
        raise KeyProblem(("kept_for_services",), problem)
