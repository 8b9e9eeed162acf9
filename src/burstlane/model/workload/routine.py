"""This module defines when a job recurs, and which of its ends are announced."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator

from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import ShortSection
from burstlane.model.yaml.fields import Name, Several, Text, choice

MAX_SCHEDULES = 100  # for each team
_SHORT_FORMS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_ENDS = ("succeeded", "failed", "cancelled")


def _cron(value: str) -> str:
    from cronsim import CronSim, CronSimError

    expression = " ".join(_SHORT_FORMS.get(value.strip().lower(), value).split())
    try:
        if len(expression.split()) != 5 or len(expression) > 200:
            raise CronSimError("it needs five fields")
        next(CronSim(expression, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration, ValueError) as error:
        raise InputError(
            f"{value[:60]!r} is not a schedule ({str(error).lower() or 'it never comes'}). Give "
            'the minute, hour, day, month and weekday in quotes, like "30 2 * * mon-fri".'
        ) from None
    return expression


Cron = Annotated[Text, AfterValidator(_cron)]


def next_time(cron: str, zone: str, after: float) -> float:
    """Return the first moment after `after` that the expression names in the time zone."""
    from cronsim import CronSim

    moments = CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone)))
    # In an hour that the clocks repeat, the library may first name a time that has passed.
    return next(moment.timestamp() for moment in moments if moment.timestamp() > after)


def _ends(value: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    return {"none": (), "false": (), "all": _ENDS}.get(word or "", value)


_End = Annotated[Literal["succeeded", "failed", "cancelled"], choice(*_ENDS)]


class Notify(ShortSection):
    """This section says which ends of a job are announced. The bare value of `on` will do."""

    bare_keys = ("on",)
    bare_types = (str, list, tuple)
    bare_schema_types = ("string", "array")

    on: Annotated[Several[_End], BeforeValidator(_ends)] = ("failed",)
    """These ends are announced: any of `succeeded`, `failed` and `cancelled`, or `all` or
    `none`.
    """
    channel: Name | None = None
    """The news goes only to this channel of the config's `alerts`. By default it goes to all those
    that get the team's alerts.
    """


@dataclass(frozen=True, slots=True)
class JobSchedule:
    """A schedule submits a file again at each time that its `cron` names, as its owner."""

    name: str
    team: str
    cron: str
    # The submission's body as JSON, and the digests of the archives that it names.
    request: str
    archives: tuple[str, ...]
    owner: str  # as the audit log names them
    token: str | None  # the digest of the token with which they set it
    user: str | None
    set_at: float
    # No time up to this one is still due.
    done_until: float
    # The ids of the workloads that it last submitted.
    last_run: tuple[str, ...] = ()
    # Why its last time made no run, or why it has stopped.
    note: str | None = None
    is_stopped: bool = False

    @property
    def key(self) -> str:
        return f"{self.team}/{self.name}"


@dataclass(frozen=True, slots=True)
class ScheduleSet:
    """A file with `cron` was accepted. It replaces the team's schedule of the same name."""

    at: float
    schedule: JobSchedule


@dataclass(frozen=True, slots=True)
class ScheduleCameDue:
    """A time has come for the schedule that was set at `set_at`, with this outcome."""

    at: float
    key: str
    set_at: float
    outcome: Literal["submitted", "skipped", "refused", "stopped"]
    workloads: tuple[str, ...] = ()
    why: str | None = None


@dataclass(frozen=True, slots=True)
class ScheduleRemoved:
    """Someone has removed a schedule."""

    at: float
    key: str
    actor: str


ScheduleEvent = ScheduleSet | ScheduleCameDue | ScheduleRemoved
