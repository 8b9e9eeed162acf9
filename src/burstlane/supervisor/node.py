"""The node's supervisor holds a rented node's lease, and drains the node in time.

It needs the server only to make the lease longer. Without one, it ends the node all the same.
"""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from burstlane.model.wire.nodes import BootSpec, CloudOrders
from burstlane.supervisor import processes
from burstlane.supervisor.folders import NodeFolder
from burstlane.supervisor.network.calls import call
from burstlane.supervisor.notices import watch_notices

DrainReason = Literal["reclaimed", "lease"]

_TICK_S = 0.05
_MAX_SYNC_S = 5
# The part of a drain that commands get. The rest is for storing what they saved.
_GRACE_SHARE = 0.7


class NodeSupervisor:
    """Renews one rented node's lease, and stops its work before the lease or a notice ends."""

    def __init__(
        self,
        boot: BootSpec,
        on_lease: Callable[[Mapping[str, Any]], None] = lambda reply: None,
        deletion_share: float = 0,
    ) -> None:
        """`deletion_share` is the last part of a drain, kept for destroying the machine."""
        self._boot, self._on_lease, self._deletion_share = boot, on_lease, deletion_share
        self._status: dict[str, object] = {}
        self._lease = boot["lease_end"], boot["drain_s"]
        self._reclaimed_at: float | None = None
        self._draining: DrainReason | None = None
        self._given_up = False
        self._wake, self._news, self._told, self._heard = (threading.Event() for _ in range(4))

    @property
    def lease_end(self) -> float:
        return self._lease[0]

    def on_notice(self, seconds_left: float) -> None:
        """Begin to drain, because the cloud is taking the node back."""
        self._reclaimed_at = self._reclaimed_at or time.time() + seconds_left
        self._wake.set()

    def watch(
        self,
        cloud: CloudOrders,
        metadata_url: str,
        warn: Callable[[str], None],
        usual_s: float | None = None,
    ) -> None:
        """Drain at once when the cloud's metadata service gives notice."""

        def warn_the_server_too(message: str) -> None:
            warn(message)
            self.tell(warning=message[:2000])

        about = (cloud, metadata_url, self.on_notice, warn_the_server_too, self._told)
        watching = partial(watch_notices, *about, usual_s=usual_s)
        threading.Thread(target=watching, daemon=True).start()

    def tell(self, **status: object) -> None:
        """Add to the status that goes with every call until the server has heard it."""
        self._status.update(status)
        self._news.set()

    def give_up(self) -> None:
        """Drain at once, because the node is of no use."""
        self._given_up = True
        self._wake.set()

    def run(self) -> DrainReason:
        """Hold the lease, drain the node, and return the reason once it is to be destroyed."""
        threading.Thread(target=self._keep_in_touch, daemon=True).start()
        # After a slow boot, the lease may have been renewed without this node having heard.
        self._heard.wait(min(max(self.lease_end - time.time(), 0) / 2, _MAX_SYNC_S))
        # Short waits: the lease is in wall-clock time, which goes on while a machine sleeps.
        while self._reclaimed_at is None and (left_s := self._until_drain()) > 0:
            self._wake.wait(min(left_s, 1))
        reason: DrainReason = "lease" if self._reclaimed_at is None else "reclaimed"
        end = self.lease_end - self._lease[1] * self._deletion_share
        end = min(end, self._reclaimed_at or end) - _TICK_S
        self._draining = reason
        self._news.set()
        busy = self._drain(reason, end)
        while time.time() < end and busy():
            time.sleep(_TICK_S)
        self._told.wait(max(min(end - time.time(), 0.5), 0))
        return reason

    def _drain(self, reason: DrainReason, end: float) -> Callable[[], bool]:
        """Stop what runs here, and return a function that says whether any of it still does."""
        if folder := self._boot["attempts_dir"]:
            node = NodeFolder(Path(folder))
            node.drain(reason, max(end - time.time(), 0) * _GRACE_SHARE)
            return lambda: any(member.alive for member in node.members())
        # On a cluster the server gives the reason, so it hears first if it can.
        self._told.wait(max(min((end - time.time()) / 10, 1), 0))
        members = processes.supervisors_on(self._boot["node"])
        processes.send(members, signal.SIGTERM)
        # They know only the workload's grace, which may be as long as the machine has left.
        call_in_s = max(end - time.time(), 0) * _GRACE_SHARE
        last_call = threading.Timer(call_in_s, processes.send, (members, processes.LAST_CALL))
        last_call.daemon = True
        last_call.start()
        return lambda: any(map(processes.is_running, members))

    def _until_drain(self) -> float:
        lease_end, drain_s = self._lease
        return 0 if self._given_up else lease_end - drain_s - time.time()

    def _keep_in_touch(self) -> None:
        """Call the server for longer leases, until it has heard that the node is draining."""
        path = f"/v1/nodes/{self._boot['node']}/sync"
        while not self._told.is_set():
            self._news.clear()
            draining, status = self._draining, dict(self._status)
            reply = call(self._boot["contact"], path, {"draining": draining} | status)
            for name in status if reply else ():
                del self._status[name]
            if reply and draining:
                self._told.set()
            elif reply and reply["lease_end"] >= self.lease_end:
                self._lease = reply["lease_end"], reply["drain_s"]
                self._on_lease(reply)
            self._heard.set()
            pause_s = min(self._until_drain() / 6, _MAX_SYNC_S if reply else 0.5)
            self._news.wait(max(pause_s, _TICK_S))
