"""This module delivers alerts. The database holds what is left to do, so any server can go on."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from burstlane.books.channels import DeliveryError, PartlyDelivered, ReadSecret, send
from burstlane.db.books import alerts
from burstlane.db.database import Database
from burstlane.model.api.books import AlertView, DeliveryView
from burstlane.model.api.workloads import timestamp
from burstlane.model.config.books import Alerts
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.units import HOUR

FIRST_RETRY_S, LONGEST_RETRY_S = 2, 900
GIVE_UP_AFTER_S = 72 * HOUR
# A claim outlasts any one try. After it, the try of a server that has died counts as failed.
CLAIM_S = 120
_POLL_S, _RESTING_S = 1, 5
_WORKERS = 8
_BATCH = 100

log = logging.getLogger(__name__)


class AlertSender:
    """This sends due alerts in the background, and retries with a growing delay."""

    def __init__(
        self,
        database: Database,
        settings: Callable[[], Alerts],
        secret: ReadSecret,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._database, self._settings, self._secret = database, settings, secret
        self._clock = clock
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_delivering, name="alerts", daemon=True)
        self._workers = ThreadPoolExecutor(_WORKERS, "alerts")
        # Each channel has one worker at a time, so that a slow one holds up no other.
        self._busy: dict[str, Future[None]] = {}

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop, after waiting for the tries under way so that their outcome is written down."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        self._workers.shutdown(cancel_futures=True)

    def deliver_due(self) -> list[Future[None]]:
        """Start the deliveries that are due, and return all the work that is under way."""
        self._busy = {
            name: delivery for name, delivery in self._busy.items() if not delivery.done()
        }
        with self._database.reading() as connection:
            rows = alerts.due(connection, self._clock(), _BATCH, self._busy.keys())
        for name in dict.fromkeys(row.channel for row in rows):
            theirs = [row for row in rows if row.channel == name]
            self._busy[name] = self._workers.submit(self._deliver, theirs)
        return list(self._busy.values())

    def try_channels(self) -> list[DeliveryView]:
        """Send one test message to each channel at once, with no retry."""
        settings, now = self._settings(), self._clock()
        if not settings.channels:
            raise InputError(
                "The config has no `alerts.channels`. Add one, and run `burstlane up`."
            )
        alert = AlertView(
            id=0,
            key="test",
            at=timestamp(now),
            kind="test",
            team=None,
            message="This is a test. Alerts will arrive here.",
            details=None,
            deliveries=[],
        )

        def try_one(name: str) -> DeliveryView:
            try:
                self._send(alert, name, settings)
            except BurstlaneError as error:
                return DeliveryView(channel=name, state="abandoned", tries=1, error=str(error))
            return DeliveryView(channel=name, state="delivered", tries=1, error=None)

        return list(self._workers.map(try_one, settings.channels))

    def _keep_delivering(self) -> None:
        while not self._stopping.wait(_POLL_S if self._settings().channels else _RESTING_S):
            try:
                self.deliver_due()
            except BurstlaneError as error:
                log.warning("Alerts wait for the database. %s", error)

    def _deliver(self, rows: list[Any]) -> None:
        """Claim and try each of one channel's deliveries in turn, and record the outcomes."""
        try:
            for row in rows:
                if self._stopping.is_set():
                    return
                with self._database.writing() as connection:
                    ours = alerts.claim(connection, row, self._clock() + CLAIM_S)
                if ours:
                    outcome = self._try(row)
                    with self._database.writing() as connection:
                        alerts.settle(connection, row, *outcome)
        except Exception:
            log.exception("An alert's delivery failed. It will be tried again.")

    def _try(self, row: Any) -> tuple[str, str | None, float]:
        """Send once, and return the delivery's new state, what went wrong, and when to
        try again.
        """
        settings = self._settings()
        if not settings.channels_for(row.team, row.channel):
            return "abandoned", "the config no longer sends this to that channel", 0
        try:
            self._send(alerts.view(row, []), row.channel, settings)
        except PartlyDelivered as error:
            return "delivered", str(error), 0
        except BurstlaneError as error:
            log.warning("Alert %d has not reached %s: %s", row.id, row.channel, error)
            now, wait_s = self._clock(), FIRST_RETRY_S * 2 ** min(row.tries, 20)
            asked_s = error.retry_after_s if isinstance(error, DeliveryError) else 0
            state = "abandoned" if now - row.at > GIVE_UP_AFTER_S else "pending"
            return state, str(error), now + min(max(wait_s, asked_s), LONGEST_RETRY_S)
        return "delivered", None, 0

    def _send(self, alert: AlertView, channel: str, settings: Alerts) -> None:
        # Not from the row's id, which a restore may give to another alert.
        what = f"{self._database.installation} {alert['key']} {alert['at']} {channel}"
        mark = hashlib.sha256(what.encode(errors="replace")).hexdigest()[:32]
        send(alert, mark, settings.channels[channel], settings.smtp, self._secret)
