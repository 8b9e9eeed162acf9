"""This module sends one launch, as often as it takes, and turns each answer into events."""

from collections.abc import Callable, Sequence

from burstlane.clouds.cloud import (
    Cloud,
    CloudError,
    CredentialsError,
    Launch,
    LaunchRefusedError,
    NotSentError,
)
from burstlane.clouds.gangs import LaunchPendingError
from burstlane.control.clock import Clock
from burstlane.model.events import Event, LaunchDelayed, LaunchRefused, NodeGone, NodeLaunched

# This long after its lease, a machine has destroyed itself or been reaped.
_SURELY_OVER_S = 600


class Launcher:
    """A launcher sends every try of one launch.

    `tell` records news while the launch is still open. `repeated` says that an earlier server may
    have sent it.
    """

    def __init__(
        self, clock: Clock, tell: Callable[[Sequence[Event]], object], *, repeated: bool
    ) -> None:
        self._clock, self._tell, self._repeated = clock, tell, repeated
        self._told: set[type] = set()
        self._since = clock.monotonic()

    def send(self, cloud: Cloud, launch: Launch) -> Sequence[Event]:
        """Try the launch once and return what became of it. Raises while the outcome is unknown."""
        names = tuple(boot["node"] for boot in launch.boots)
        repeated, self._repeated = self._repeated, True
        try:
            return [
                NodeLaunched(machine.started_at, machine.node, machine.id)
                for machine in cloud.launch(launch)
            ]
        except LaunchRefusedError as refusal:
            now, undone = self._clock.now(), refusal.undone
            unmade = tuple(
                name for name in names if all(machine.node != name for machine in undone)
            )
            lingering = tuple(machine.node for machine in undone if machine.ended_at is None)
            return [
                *(NodeLaunched(machine.started_at, machine.node, machine.id) for machine in undone),
                LaunchRefused(now, unmade, refusal.cause, str(refusal), lingering),
                *(
                    NodeGone(machine.ended_at, machine.node, "released")
                    for machine in undone
                    if machine.ended_at is not None
                ),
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
