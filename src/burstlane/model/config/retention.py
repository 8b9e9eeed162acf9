"""This module defines the config's `retention` section, and words the message for what expired."""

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
    """This section says how long the parts of an ended workload are kept. By default they are kept
    for ever. The shortest period is one day.
    """

    logs: Period | None = None
    """Logs are kept for this long after their workload has ended. This also covers the ended
    replicas of a live service or worker.
    """
    checkpoints: Period | None = None
    """Checkpoints are kept for this long after their workload has ended."""
    outputs: Period | None = None
    """Outputs are kept for this long after their workload has ended. They stay for as long as a
    workload that names it in `after` has not ended.
    """
    workloads: Period | None = None
    """This long after a workload has ended, all of it is deleted: its logs, checkpoints, outputs,
    attempts, commands and variables. The ledger and the audit log stay.
    """

    code: Period | None = None
    """Code and packed environments are kept for this long after the last workload that used them
    has ended. By default it is the period of `workloads`.
    """

    @property
    def code_period(self) -> float | None:
        return self.code or self.workloads

    def period(self, part: Part) -> float | None:
        """Return the seconds for which this part is kept, or None if it is kept for ever."""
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
    """Return the message that tells a user that this part of a workload expired at `at`."""
    when = f"expired on {(timestamp(at) or '')[:10]}, by the config's `retention`"
    if part == "workloads":
        return f"{name} {when}. `burstlane cost` and `burstlane audit` still have it."
    return f"The {part} of {name} {when}. Only running it again brings them back."
