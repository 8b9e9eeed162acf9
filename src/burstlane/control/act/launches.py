"""Sending one launch, as often as it takes, and what each answer means for the records."""

from collections.abc import Callable, Sequence

from burstlane.clouds.cloud import (
    Cloud,
    CloudError,
    CredentialsError,
    Launch,
    LaunchRefusedError,
    NotSentError,
)
from burstlane.clouds.slow_launch import LaunchPendingError
from burstlane.control.clock import Clock
from burstlane.model.events import Event, LaunchDelayed, LaunchRefused, NodeGone, NodeLaunched

# After its lease, the time by which a machine has destroyed itself or been reaped.
_SURELY_OVER_S = 600


class Launcher:
    """`tell` records news while the launch is still open. `repeated`: it may have been sent."""

    def __init__(
        self, clock: Clock, tell: Callable[[Sequence[Event]], object], *, repeated: bool
    ) -> None:
        self._clock, self._tell, self._repeated = clock, tell, repeated
        self._told: set[type] = set()
        self._since = clock.monotonic()

    def send(self, cloud: Cloud, launch: Launch) -> Sequence[Event]:
        """Raises while the outcome is unknown."""
        names = tuple(boot["node"] for boot in launch.boots)
        repeated, self._repeated = self._repeated, True
        try:
            return [NodeLaunched(it.started_at, it.node, it.id) for it in cloud.launch(launch)]
        except LaunchRefusedError as refusal:
            now, undone = self._clock.now(), refusal.undone
            unmade = tuple(name for name in names if all(it.node != name for it in undone))
            return [
                *(NodeLaunched(it.started_at, it.node, it.id) for it in undone),
                LaunchRefused(now, unmade, refusal.cause, str(refusal)),
                *(NodeGone(it.ended_at or now, it.node, "released") for it in undone),
            ]
        except CloudError as error:
            now = self._clock.now()
            # Being shut out says nothing about what an earlier try has made.
            made_nothing = isinstance(error, CredentialsError | NotSentError) and not repeated
            # By then whatever it made is of no use. Only the cloud's answer can get that booked,
            # so one error after a long outage, or after a jump of the clock, is not enough.
            overdue_s = now - launch.boots[0]["lease_end"]
            tried_s = self._clock.monotonic() - self._since
            if made_nothing or min(overdue_s, tried_s) > _SURELY_OVER_S:
                denied = isinstance(error, CredentialsError)
                return [LaunchRefused(now, names, "credentials" if denied else "error", str(error))]
            if type(error) not in self._told and not isinstance(error, LaunchPendingError):
                self._told.add(type(error))
                self._tell([LaunchDelayed(now, names, str(error))])
            raise
