"""This adapter measures any queue whose depth Prometheus knows."""

import json
import math
from urllib.parse import urlencode

from burstlane.model.workload.queue_address import QueueAddress, QueueReading
from burstlane.queues.queue import TIMEOUT_S, QueueError
from burstlane.system import http

_MAX_REPLY_BYTES = 1_000_000


class PrometheusQueue:
    """Reads a queue's depth and age with the workload's PromQL queries."""

    def __init__(self, address: QueueAddress, secret: str | None) -> None:
        self._address, self._secret = address, secret

    def read(self) -> QueueReading:
        address = self._address
        waiting = math.ceil(sum(self._values("query")))
        in_flight = (
            math.ceil(sum(self._values("in_flight_query"))) if address.in_flight_query else None
        )
        # An empty queue often has no age at all.
        oldest_s = max(self._values("age_query")) if address.age_query and waiting else None
        return QueueReading(waiting, in_flight, oldest_s)

    def close(self) -> None:
        """Do nothing, as no connection is kept."""

    def _values(self, key: str) -> list[float]:
        """Run the query that the address has under `key`, and return its values."""
        url, query = self._address.url, getattr(self._address, key)
        values = [value for _, value in instant_query(url, self._secret, query, key)]
        if not values or not all(0 <= value < math.inf for value in values):
            found = "a value that is no count" if values else "no series"
            raise QueueError(f"`{key}` gave {found}, which is not taken for zero. Check the query.")
        return values


def instant_query(
    url: str, secret: str | None, query: str, key: str, max_bytes: int = _MAX_REPLY_BYTES
) -> list[tuple[dict[str, str], float]]:
    """Return the labels and the value of each series that a query gives. Errors name it `key`.

    No redirect is followed: the operator has allowed this URL only.
    """
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    if secret:
        headers["Authorization"] = f"Bearer {secret.strip()}"
    target, form = f"{url.rstrip('/')}/api/v1/query", urlencode({"query": query})
    try:
        answer = http.send("POST", target, headers, form, timeout_s=TIMEOUT_S, max_bytes=max_bytes)
    except (*http.REQUEST_ERRORS, ValueError) as error:
        cause = error if isinstance(error, OSError) else type(error).__name__
        raise QueueError(f"Prometheus at {url} did not answer: {cause}") from None
    try:
        reply = json.loads(answer.body)
        if reply["status"] == "error":
            raise QueueError(f"Prometheus refused `{key}`: {str(reply['error'])[:200]}")
        kind, result = reply["data"]["resultType"], reply["data"]["result"]
        found = [{"value": result}] if kind == "scalar" else result
        return [(dict(series.get("metric", {})), float(series["value"][1])) for series in found]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise QueueError(
            f"{url} answered `{key}` with HTTP {answer.status} and no numbers. Check "
            "`url` and `secret`, and that the query gives instant values, as `sum()` does."
        ) from None
