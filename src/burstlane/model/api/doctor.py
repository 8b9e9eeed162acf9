"""These are the records that `burstlane doctor` reports."""

from typing import Literal

from typing_extensions import TypedDict

Level = Literal["ok", "skipped", "warning", "failure"]
Group = Literal["infrastructure", "platform", "security"]

GROUPS: tuple[Group, ...] = ("infrastructure", "platform", "security")
_PLATFORM = ("server", "engine", "job", "offers", "prices", "team-quota", "reaper", "datasets")
_SECURITY = ("bucket-region", "store-access", "isolation", "audit", "tls", "list", "config")


class CheckView(TypedDict):
    """This is the result of one check, with the fix if it failed."""

    group: Group
    check: str
    pool: str | None
    level: Level
    detail: str
    fix: str
    seconds: float  # how long the check took


class ProbePool(TypedDict):
    """This tells `doctor` how to test a pool with a job."""

    name: str
    engine: str
    rented: bool
    real: bool  # whether a node costs money
    bridged: bool  # whether its nodes get home by the bridge or a VPN, and so need TLS
    # Why two teams' jobs are not tried against each other here, if they are not.
    unprobed: str | None
    per_user: bool  # it keeps Unix users apart, not teams
    # The node to rent: its GPUs, market and price for an hour. No price if nothing is on offer.
    gpus: int
    market: str
    price: str | None


class SetupView(TypedDict):
    """This describes the server and its pools on real clouds, for a bug report."""

    versions: dict[str, str]
    # Each pool's keys that differ from the defaults, without the values that name the operator.
    pools: dict[str, dict[str, str]]
    # Words that would identify the operator, each with what to print in its place.
    private: dict[str, str]


class ExamView(TypedDict):
    """This holds what the server found by itself, and the pools that jobs have yet to test."""

    findings: list[CheckView]
    pools: list[ProbePool]
    teams: list[str]
    quotas: dict[str, int]
    currency: str
    setup: SetupView


def finding(
    check: str, pool: str | None, level: Level, detail: str, fix: str = "", seconds: float = 0
) -> CheckView:
    """Return the result of a check, in the group that the check belongs to."""
    group = GROUPS[1] if check in _PLATFORM else GROUPS[2] if check in _SECURITY else GROUPS[0]
    return CheckView(
        group=group, check=check, pool=pool, level=level, detail=detail, fix=fix, seconds=seconds
    )
