"""This module puts a managed cluster's autoscaler behind the cloud Protocol."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from burstlane.clouds.cloud import (
    ANY_INSTALLATION,
    CloudError,
    CredentialsError,
    Finding,
    Launch,
    LaunchRefusedError,
    Leftover,
    Machine,
    ThrottledError,
)
from burstlane.clouds.gangs import before_any_request
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError
from burstlane.managed import claims
from burstlane.managed.checks import findings
from burstlane.managed.holdings import Holding, Holdings
from burstlane.managed.late_nodes import awaiting, with_late_nodes
from burstlane.managed.launches import GangLaunch
from burstlane.managed.lifetimes import Lifetimes, machine_of
from burstlane.managed.node_jobs import NodeJobs
from burstlane.managed.offers import cluster_offers
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.providers.managed import ManagedPool

# An ended claim is listed for this long, so that the controller has surely booked its end.
_ENDED_KEPT_S = 300


class ManagedCloud:
    """This rents nodes by creating Jobs that need them. `Cloud` describes its methods."""

    poll_s: float = 1

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._config, self._home, self._marks = config, home, marks.Marks(installation, pool)
        self._pool = config.pool_as(pool, ManagedPool)
        self._holdings = Holdings(self._pool, self._marks)
        self._jobs = NodeJobs(self._pool, self._marks)
        self._lifetimes = Lifetimes(self._pool, self._holdings, self._marks.owner)
        self._ended_since: dict[str, float] = {}

    def offers(self) -> Sequence[Offer]:
        return cluster_offers(self._marks.pool, self._config, self._home)

    def launch(self, launch: Launch) -> Sequence[Machine]:
        with before_any_request(), _as_cloud_errors():
            held = self._holdings.read()
        with _as_cloud_errors(has_begun=True):
            # A claim that takes a late node pays only from then on, so the time before is booked.
            held = with_late_nodes(self._pool, self._holdings, held)
            records = GangLaunch(launch, self._pool, self._holdings, self._jobs).advance(held)
        return [machine_of(record, time.time()) for record in records]

    def machines(self) -> Sequence[Machine]:
        with _as_cloud_errors():
            held = self._holdings.read()
            if self._marks.installation == ANY_INSTALLATION:  # Others' claims are only read.
                found = (holding.claim for holding in held.values())
                return [machine_of(claim.record, claim.job.created_at) for claim in found]
            held = with_late_nodes(self._pool, self._holdings, held)
            nodes = self._holdings.nodes() if held else {}
            listed = [self._lifetimes.machine(holding, held, nodes) for holding in held.values()]
            self._forget_the_ended(held)
        return listed

    def renew(self, machine: str, lease_end: float) -> None:
        with _as_cloud_errors():
            holding = self._holdings.read().get(machine)
            if holding is None or holding.link is None:
                return
            # The record comes last, so that a renewal that was cut short is made again.
            claims.set_deadline(self._holdings.api, holding.link, lease_end)
            holding.claim.note(self._holdings.api, lease_end=lease_end)

    def terminate(self, machine: str) -> None:
        with _as_cloud_errors():
            if holding := self._holdings.read().get(machine):
                self._holdings.release(holding)

    def leftovers(self) -> Sequence[Leftover]:
        return ()

    def remove(self, leftover: Leftover) -> None:
        """Do nothing, because a node's disks and addresses are its autoscaler's to delete."""

    def check(self) -> Sequence[Finding]:
        return list(findings(self._marks, self._config, self._holdings, self._jobs, self.offers))

    def close(self) -> None:
        self._holdings.close()

    def _forget_the_ended(self, held: dict[str, Holding]) -> None:
        now = time.monotonic()
        self._ended_since = {
            name: self._ended_since.get(name, now)
            for name, holding in held.items()
            if holding.claim.record.ended_at is not None
        }
        # Without its claim, a node could pass for the late node of an earlier one.
        awaited_since = min(
            (claim.job.created_at for claim in awaiting(held.values())), default=math.inf
        )
        needed = {
            holding.claim.job.uid
            for name, holding in held.items()
            if now <= self._ended_since.get(name, math.inf) + _ENDED_KEPT_S
            or holding.claim.record.is_awaited
            or (holding.claim.record.started_at or 0) >= awaited_since
        }
        for claim in (holding.claim for holding in held.values()):
            if claim.job.uid not in needed and not claim.record.is_surplus:
                self._holdings.delete(claim.job)


@contextmanager
def _as_cloud_errors(*, has_begun: bool = False) -> Iterator[None]:
    """Raise the cluster's errors as a cloud's.

    Once a launch `has_begun`, none may be a CredentialsError, which means that nothing was made.
    """
    try:
        yield
    except (CloudError, LaunchRefusedError):
        raise
    except BurstlaneError as error:
        code = error.code if isinstance(error, ApiError) else None
        if code in (401, 403) and not has_begun:
            raise CredentialsError(str(error)) from None
        raise (ThrottledError if code == 429 else CloudError)(str(error)) from None
