"""The `retention` section of the config, and the words for what it has deleted."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, model_validator

from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError
from burstlane.model.units import HOUR, format_duration
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Duration

Part = Literal["logs", "checkpoints", "outputs", "workloads"]
PARTS: tuple[Part, ...] = get_args(Part)


def _a_day_or_more(seconds: float) -> float:
    # `30` is seconds and `6m` minutes, where days and months were surely meant.
    if seconds < 24 * HOUR:
        raise InputError(
            f"this is {format_duration(seconds)}, and the least is 1d. Write it like 30d or 12w, "
            "or leave it out to delete nothing."
        )
    return seconds


Period = Annotated[Duration, AfterValidator(_a_day_or_more)]


class Retention(Section):
    """How long after a workload has ended its parts are kept. By default, for ever."""

    logs: Period | None = None
    """Also those of a live service's or worker's replicas that have ended."""
    checkpoints: Period | None = None
    outputs: Period | None = None
    """They stay for as long as a workload that names it in `after` has not ended."""
    workloads: Period | None = None
    """All of it: those three, its attempts, and its commands and variables."""

    code: Period | None = None
    """Code and packed environments, from when the last workload that used them ended. By default,
    as `workloads`."""

    @property
    def code_period(self) -> float | None:
        return self.code or self.workloads

    def period(self, part: Part) -> float | None:
        own: float | None = getattr(self, part)
        return own or self.workloads

    @model_validator(mode="after")
    def _check(self) -> Self:
        for part in PARTS:
            if self.workloads and (self.period(part) or 0) > self.workloads:
                problem = f"a workload's {part} go with it, after {format_duration(self.workloads)}"
                raise KeyProblem((part,), f"{problem}. Shorten this, or lengthen `workloads`.")
        return self


def in_words(name: str, part: Part, at: float) -> str:
    when = f"expired on {(timestamp(at) or '')[:10]}, by the config's `retention`"
    if part == "workloads":
        return f"{name} {when}. `burstlane cost` and `burstlane audit` still have it."
    return f"The {part} of {name} {when}. Only running it again brings them back."
