"""This module runs a cloud's read-only checks, so that one that fails does not hide the others."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from burstlane.clouds.cloud import Finding
from burstlane.clouds.prepaid import Reservations
from burstlane.model.config.pools import PricedPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.providers.unpriced import PRICE_FIX, missing_prices

EXPORT = "apply what `burstlane export terraform` writes"
NO_IDENTITY = "Nodes have no identity, so none can touch another."
_BY_HAND = "Check it in the cloud's console."

Result = TypeVar("Result")
# Returns what is well, in words, or else its own finding. It may raise our errors.
Check = Callable[[], str | Finding]


def run_checks(checks: Mapping[str, tuple[Check, str]]) -> Iterator[Finding]:
    """Run the checks, each given with its fix, and yield the findings. Stop if the credentials
    fail.
    """
    return with_times(_run_checks(checks))


def _run_checks(checks: Mapping[str, tuple[Check, str]]) -> Iterator[Finding]:
    for name, (check, fix) in checks.items():
        try:
            found = check()
        except BurstlaneError as error:
            found = Finding(name, "failure", str(error), fix)
        except (LookupError, TypeError, ValueError) as error:
            found = Finding(
                name, "warning", f"The answer can't be read: {error!r}.", fix or _BY_HAND
            )
        yield Finding(name, "ok", found) if isinstance(found, str) else found
        if name == "credentials" and not isinstance(found, str):
            return


def with_times(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Note on each finding how long it took to make."""
    return (replace(found, seconds=seconds) for found, seconds in each_with_time(findings))


def each_with_time(results: Iterable[Result]) -> Iterator[tuple[Result, float]]:
    """Pair each result of a lazy series with the seconds that it took to come."""
    began = time.monotonic()
    for result in results:
        yield result, round(time.monotonic() - began, 2)
        began = time.monotonic()


def no_reaper(why: str) -> Finding:
    detail = f"{why} For a node that hangs, budgets depend on the controller."
    return Finding("reaper", "warning", detail, f"To add the reaper, {EXPORT}.")


def priced(pool: PricedPool, offers: Sequence[Offer], check: str = "prices") -> Finding:
    """Name each type and market that the pool allows and can't rent for want of a price."""
    fix = f"Check `types`, `markets` and `zones`. {PRICE_FIX}"
    if not offers:
        detail = f"No price is known for what the pool may rent in {pool.region}."
        return Finding(check, "failure", detail, fix)
    detail = f"{len({offer.type for offer in offers})} instance types are sold and have a price"
    clauses = [missing_prices(pool, offers, market) for market in pool.markets]
    if missing := "; ".join(filter(None, clauses)):
        return Finding(check, "warning", f"{detail}, but {missing}.", fix)
    return Finding(check, "ok", f"{detail}.")


def prices_check(pool: PricedPool, offers: Callable[[], Sequence[Offer]]) -> tuple[Check, str]:
    """Return the check that everything the pool may rent has a price, with its fix."""
    return lambda: priced(pool, offers()), "Correct the config's `prices` or `usd_rate`."


def reservations_check(reservations: Reservations) -> tuple[Check, str]:
    """Return the check that the pool's reservations will be used, with its fix."""
    fix = f"For the role that may read them, {EXPORT}."
    return lambda: worst(reservations.findings(), "The pool lists none."), fix


def worst(findings: Iterable[Finding], otherwise: str) -> str | Finding:
    """Reduce several findings to the one that a check gives."""
    levels = ("failure", "warning", "ok")
    return min(findings, key=lambda finding: levels.index(finding.level), default=otherwise)


def gpu_quota(allowed: Mapping[str, int], cap: int, fix: str) -> str | Finding:
    """Compare the pool's cap with `allowed`, the GPUs that the quotas permit on each market."""
    counts = " and ".join(f"{number} {market}" for market, number in allowed.items())
    if sum(allowed.values()) >= cap:
        return f"The quotas allow {counts} GPUs."
    detail = f"The quotas allow {counts} GPUs, fewer than `max_gpus: {cap}`."
    return Finding("quota", "warning", detail, fix)
