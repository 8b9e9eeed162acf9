"""These records hold the reasons for a decision as data. `why` and the audit log show them."""

from dataclasses import dataclass
from typing import Literal

from burstlane.model.fleet import Market

Verdict = Literal["chosen", "possible", "refused"]
# These say why an option is refused.
RefusalReason = Literal[
    "residency",
    "access",
    "lane",
    "latency",
    "budget",
    "quota",
    "cap",
    "no-fit",
    "no-capacity",
    "not-spot-safe",
    "market",
    "transfer",
    "deadline",
    "baseline",
    "link",
    "spread",
    "stays-home",
]
# These say why an option is chosen, or possible but not chosen.
ChoiceReason = Literal[
    "home-first",
    "reuse",
    "cheapest",
    "costs-more",
    "max-wait",
    "queue",
]
Reason = Literal[RefusalReason, ChoiceReason]


@dataclass(frozen=True, slots=True)
class Option:
    """An option is the best that one pool has on one market, with the verdict on it.

    The expected cost is in millionths of the currency, or None if it can't be known.
    """

    pool: str
    market: Market
    verdict: Verdict
    reason: Reason
    detail: str
    expected_cost: int | None = None
    type: str | None = None
    zone: str | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """A decision says where a workload goes or why it waits, with every option considered."""

    at: float
    summary: str
    options: tuple[Option, ...]
    lane: str | None = None
    tiers: tuple[str, ...] = ()

    @property
    def verdicts(self) -> tuple[tuple[str, ...], ...]:
        """Return the parts of the decision whose change makes it worth recording again."""
        return tuple(
            (option.pool, option.market, option.verdict, option.reason) for option in self.options
        )
