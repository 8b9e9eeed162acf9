"""Makes the five checks that say whether a team, or a type of workload, should burst."""

from dataclasses import dataclass
from typing import Literal

from burstlane.model.tiers import BY_COUNTRY, ON_PREM
from burstlane.model.units import HOUR, format_size
from burstlane.planner import wording
from burstlane.planner.assumptions import Assumptions, Profile
from burstlane.planner.closed_form import HOURS_PER_MONTH, cheapest_floor, monthly_cost
from burstlane.planner.duration import DurationCurve
from burstlane.planner.no_bursting import fleet_for_nearly_all, fleet_with_short_waits, is_steady
from burstlane.planner.rates import rates_for
from burstlane.planner.work import JobColumns

Result = Literal["pass", "caution", "fail", "unknown"]
Finding = tuple[Result, str]

CHECKS = ("demand pattern", "start-up delay", "checkpoint or queue", "data location", "unit cost")
# A job this many times as long as its start-up delay hardly notices it.
_LONG_JOB = 5
_SLOW_COPY_S = HOUR


@dataclass(frozen=True)
class Check:
    """The result of one check, with its evidence in words."""

    name: str
    result: Result
    detail: str


@dataclass(frozen=True)
class Assessment:
    """One group's size, and the results of its five checks."""

    name: str
    gpu_hours: float
    peak_gpus: int
    checks: tuple[Check, ...]
    confined: bool  # It is not allowed to burst, whatever that would save.

    @property
    def objections(self) -> list[Check]:
        """Return the checks that the group failed."""
        return [check for check in self.checks if check.result == "fail"]


def assess(work: JobColumns, group: int, given: Assumptions) -> Assessment:
    """Make all five checks for the group at that position in `work.groups`."""
    curve = DurationCurve.of(work.demand_of([group]))
    profile = work.groups[group].profile
    delay, location = _start_up_delay(work, group, given), _data_location(profile, given)
    findings = (
        _demand_pattern(work, group, curve),
        delay,
        _checkpoint_or_queue(profile),
        location,
        _unit_cost(work, group, curve, given),
    )
    return Assessment(
        name=work.groups[group].name,
        gpu_hours=float(work.gpu_hours[work.group == group].sum()),
        peak_gpus=curve.peak,
        checks=tuple(Check(name, *finding) for name, finding in zip(CHECKS, findings, strict=True)),
        confined="fail" in (delay[0], location[0]),
    )


def _demand_pattern(work: JobColumns, group: int, curve: DurationCurve) -> Finding:
    fleet = fleet_for_nearly_all(work, [group], curve)
    evidence = f"it would keep {wording.count(fleet, 'GPU')} {curve.duty_cycle(fleet):.0%} busy"
    if is_steady(work, [group], curve):
        return "fail", f"steady: {evidence}"
    return "pass", f"uneven: {evidence}"


def _start_up_delay(work: JobColumns, group: int, given: Assumptions) -> Finding:
    """Check whether the group's work can wait for a rented node to start."""
    profile, waited_s = work.groups[group].profile, work.groups[group].recorded_wait_s
    delay_s = given.boot_time
    delay = wording.time(delay_s)
    if profile.latency == "critical":
        return "fail", "latency-critical work can't wait for a node to start"
    own = work.group == group
    hours = work.gpu_hours[own]
    long_share = hours[work.duration[own] >= _LONG_JOB * delay_s].sum() / hours.sum()
    if long_share < 0.5:
        return "caution", f"a {delay} start is long for {1 - long_share:.0%} of its work"
    if profile.latency == "sensitive":
        return "caution", f"latency-sensitive: rent ahead of need, as a start takes {delay}"
    if waited_s is not None and waited_s >= delay_s:
        return "pass", f"it waits {wording.time(waited_s)} today at p95; a start takes {delay}"
    evidence = f"a {delay} start is short for {long_share:.0%} of its work"
    return ("pass", evidence) if profile.latency else ("unknown", f"not stated; {evidence}")


def _checkpoint_or_queue(profile: Profile) -> Finding:
    if profile.checkpoint:
        return "pass", "it checkpoints, so it can use spot"
    if profile.checkpoint is None:
        return "unknown", "not stated whether it checkpoints"
    if profile.max_wait:
        return "pass", f"no checkpoints, but it can queue for {wording.time(profile.max_wait)}"
    return "caution", "it neither checkpoints nor queues, so each peak is at the full price"


def _data_location(profile: Profile, given: Assumptions) -> Finding:
    """Check whether the group's data may go to the cloud region, and how long copying takes."""
    cloud = f"is in {given.cloud_country}" if given.cloud_country else "has no stated country"
    if profile.tier == ON_PREM:
        return "fail", "its data must stay on the premises"
    if profile.tier in BY_COUNTRY and given.cloud_country not in BY_COUNTRY[profile.tier].countries:
        return "fail", f"its data is {profile.tier}, and the cloud region {cloud}"
    if profile.latency == "sensitive" and not (given.country == given.cloud_country is not None):
        home = given.country or "home's country (not stated)"
        return "fail", f"latency-sensitive work stays in {home}, and the cloud region {cloud}"
    if profile.tier is None:
        return "unknown", "not stated where its data may be"
    if profile.data_size and not profile.cloud_copy:
        copy_s = profile.data_size / given.bandwidth
        moving = f"{format_size(profile.data_size)} takes {wording.time(copy_s)} to copy"
        if copy_s > _SLOW_COPY_S:
            return "caution", f"{moving}: keep a copy in the cloud"
        return "pass", f"its data may leave; {moving}"
    return "pass", "its data may leave" + (", and has a cloud copy" if profile.cloud_copy else "")


def _unit_cost(work: JobColumns, group: int, curve: DurationCurve, given: Assumptions) -> Finding:
    """Check whether a GPU-hour of the group's work costs less with bursting than without."""
    rates = rates_for(work, [group], given, spot=bool(work.groups[group].profile.checkpoint))
    at_home = fleet_with_short_waits(work, [group]) * rates.owned / curve.mean
    bursting = monthly_cost(curve, cheapest_floor(curve, rates), rates)
    bursting /= HOURS_PER_MONTH * curve.mean
    evidence = (
        f"a GPU-hour costs {wording.price(bursting, given.currency)} bursting "
        f"and {wording.price(at_home, given.currency)} at home"
    )
    saving = 1 - bursting / at_home
    return "fail" if saving < 1e-9 else "caution" if saving < given.min_saving else "pass", evidence
