"""Any queue whose depth Prometheus knows."""

import http.client
import json
import math
from urllib.parse import urlencode, urlsplit

from burstlane.model.workload.queue_address import QueueAddress, QueueReading
from burstlane.queues.queue import TIMEOUT_S, QueueError

_MAX_REPLY_BYTES = 1_000_000


class PrometheusQueue:
    def __init__(self, address: QueueAddress, secret: str | None) -> None:
        self._address = address
        self._headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if secret:
            self._headers["Authorization"] = f"Bearer {secret.strip()}"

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
        """No connection is kept."""

    def _values(self, key: str) -> list[float]:
        status, body = self._ask(getattr(self._address, key))
        try:
            reply = json.loads(body)
            if reply["status"] == "error":
                raise QueueError(f"Prometheus refused `{key}`: {str(reply['error'])[:200]}")
            kind, result = reply["data"]["resultType"], reply["data"]["result"]
            samples = [result] if kind == "scalar" else [series["value"] for series in result]
            values = [float(value) for _, value in samples]
        except (ValueError, KeyError, TypeError):
            raise QueueError(
                f"{self._address.url} answered `{key}` with HTTP {status} and no numbers. Check "
                "`url` and `secret`, and that the query gives instant values, as `sum()` does."
            ) from None
        if not values or not all(0 <= value < math.inf for value in values):
            found = "a value that is no count" if values else "no series"
            raise QueueError(f"`{key}` gave {found}, which is not taken for zero. Check the query.")
        return values

    def _ask(self, query: str) -> tuple[int, bytes]:
        """No redirect is followed: the operator has allowed this URL only."""
        url = urlsplit(self._address.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            connection = kind(url.netloc, timeout=TIMEOUT_S)
            try:
                form = urlencode({"query": query})
                connection.request("POST", f"{url.path}/api/v1/query", form, self._headers)
                reply = connection.getresponse()
                return reply.status, reply.read(_MAX_REPLY_BYTES)
            finally:
                connection.close()
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise QueueError(f"Prometheus at {self._address.url} did not answer: {cause}") from None
