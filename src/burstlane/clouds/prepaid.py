"""This module presents a pool's reservations, as offers of their own.

A reservation is paid for whether or not it is used, so its offer has no price. A launch is for the
reservation or for the open market, never both: what is booked as paid is never billed again.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.book import PriceBook
from burstlane.clouds.catalog.offers import offer_of
from burstlane.clouds.cloud import CloudError, Finding, LaunchRefusedError
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.fleet import Offer, Prepaid

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reservation:
    """An active reservation. `name` and `type` are as the pool lists it, and `record` is the
    cloud's.
    """

    name: str
    type: str
    zone: str
    nodes: int
    ends_at: float | None
    record: Any


class Reservations:
    """This holds a pool's reservations.

    `fetch` asks the cloud which of the listed ones are active.
    """

    def __init__(
        self, pool: str, config: Config, home: Path, fetch: Callable[[], Iterable[Reservation]]
    ) -> None:
        self._name, self._config, self._home, self._fetch = pool, config, home, fetch
        self._pool = config.pool_as(pool, CloudPool)
        self._known: list[Reservation] = []

    def offers(self) -> list[Offer]:
        """Return an offer for each reservation. If the cloud can't say, its last word holds."""
        if not self._pool.reservations:
            return []
        try:
            self._known = list(self._fetch())
        except (CloudError, LaunchRefusedError) as error:
            log.warning("Pool %s: its reservations can't be read. %s", self._name, error)
        types = PriceBook(self._config.prices, self._home).types(self._pool.cloud)
        return [
            replace(
                offer_of(self._name, self._config, held.type, types[held.type], held.zone),
                prepaid=Prepaid(held.name, held.nodes, held.ends_at),
            )
            for held in self._known
            if held.type in types and held.nodes
        ]

    def of(self, offer: Offer) -> Reservation | None:
        """Return the reservation that a launch is for, or None if it is for the open market."""
        if offer.prepaid is None:
            return None
        wanted = (offer.prepaid.name, offer.type, offer.zone)
        for listing in (lambda: self._known, self._fetch):
            for held in listing():
                if (held.name, held.type, held.zone) == wanted:
                    return held
        raise LaunchRefusedError("no-capacity", f"the reservation {wanted[0]} is not active")

    def findings(self) -> Iterator[Finding]:
        """Say of each listed reservation whether it will be used. It may raise CloudError."""
        active = list(self._fetch()) if self._pool.reservations else []
        types = PriceBook(self._config.prices, self._home).types(self._pool.cloud)
        for kind, names in self._pool.reservations.items():
            for name in names:
                found = [held for held in active if (held.name, held.type) == (name, kind)]
                if not found:
                    detail = f"{name} is not an active reservation of {kind} in the pool's zones."
                    fix = "Correct `reservations`, or add its zone to `zones` and `subnets`."
                    yield Finding("reservations", "warning", detail, fix)
                elif kind not in types:
                    detail = f"{name} is not used, as the GPUs and cores of {kind} are not known."
                    yield Finding("reservations", "warning", detail, "Describe it in a price file.")
                else:
                    places = ", ".join(f"{held.nodes} {kind} in {held.zone}" for held in found)
                    yield Finding("reservations", "ok", f"{name} holds {places}.")
