"""This module defines what burstlane needs from an engine.

Every call may block, fail, or be made twice. One pool's calls are made one at a time, and each has
to give up within a minute or so.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from burstlane.model.config.config import Config
from burstlane.model.config.pools import ClusterPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Held, Offer, OwnedNode, Shape
from burstlane.model.native import NativeEnding, NativeUse
from burstlane.model.survey import MemberState, NativeJob, RentedNode, Survey
from burstlane.model.wire.nodes import MemberSpec, StopReason

# A plug-in imports all that it needs from here, because the model's modules may move.
__all__ = [
    "WIND_DOWN_S",
    "ClusterPool",
    "Config",
    "Engine",
    "Held",
    "MemberSpec",
    "MemberState",
    "Mount",
    "NativeJob",
    "Offer",
    "Order",
    "OrderRefusedError",
    "OwnedNode",
    "RentedNode",
    "Run",
    "Shape",
    "StopReason",
    "Survey",
]

# After a command's grace period, its supervisor still has to store what it saved.
WIND_DOWN_S = 30


class OrderRefusedError(BurstlaneError):
    """Nothing was started, and a retry would not help. The attempt fails with these words."""


class Run(NamedTuple):
    """A run is an attempt as its engine knows it."""

    # This idempotency key is unique in the installation. It has up to 50 of a-z, 0-9, `.` and `-`.
    key: str
    team: str
    size: int
    # There is a node for each rank, or none if the engine is to choose among the pool's own.
    # On a shared pool these are always rented nodes, and the ranks may take them in any order.
    nodes: tuple[str, ...] = ()
    # This is the `NativeJob.id` of an adopted job, which runs as it is, with no supervisor.
    adopted: str | None = None
    # An adopted job that is not held keeps its place at home while it is let onto `nodes`.
    held: bool = True


class Mount(NamedTuple):
    """A mount is a path that has to mean the same inside a container as on the node."""

    path: str
    writable: bool


@dataclass(frozen=True)
class Order:
    """An order holds all that an engine needs to start a run."""

    run: Run
    name: str
    # Each member needs these resources. No memory or disk means the engine's default.
    needs: Shape
    # There is one for each rank, and none for an adopted job.
    members: Sequence[MemberSpec] = field(default=(), repr=False)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Where `run.nodes` is empty, these are the pool's own nodes that suit the run.
    among: tuple[str, ...] = ()
    # This is the submitter's Unix user.
    user: str | None = None
    image: str | None = None
    mounts: tuple[Mount, ...] = ()
    grace_s: float = 30
    timeout_s: float | None = None
    # Whether a tier binds the run, and so its output.
    restricted: bool = False
    # A probe of `doctor` is an operator's job, and that user need not belong to the team.
    is_probe: bool = False

    def payload(self, wrapper: Sequence[str] = (), *, with_secrets: bool = True) -> str:
        """Return the JSON that `python -m burstlane.supervisor member FILE RANK` reads.

        Keep it private. Without the secrets in it, the supervisor asks the server for them.
        `wrapper` goes before each of the user's commands, to run it in a container. In it,
        `{scratch}:{scratch}` stands for the mounts of its workspace, and `{cache}` for its cache.
        """
        secrets = dict(self.secrets) if with_secrets else {}
        return json.dumps({"members": list(self.members), "secrets": secrets, "wrapper": wrapper})


class Engine(Protocol):
    """An engine runs work on an owned pool, and on the rented nodes that join it.

    Its entry point group is `burstlane.engines`.
    """

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        """Make no call to the cluster here, since it may be down."""

    def survey(self, runs: Collection[Run]) -> Survey:
        """Return the pool's nodes, these runs and other people's jobs, and change nothing.

        Raise rather than show too little. The survey has to show every run whose `start` has
        returned, until `tidy` or the engine forgets it.
        """

    def start(self, order: Order) -> None:
        """Queue the run, or release the adopted job. Repeating a key starts nothing twice.

        The engine never restarts it. It may raise OrderRefusedError.
        """

    def withdraw(self, run: Run) -> bool:
        """Take the run out of the queue, or put an adopted job back on hold, unless it has begun.

        Return True if it has not begun and now never will, as when it is unknown or already
        withdrawn.
        """

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        """Send SIGTERM to the run's supervisors, and SIGKILL `WIND_DOWN_S` after `grace_s`.

        Return at once, and succeed if the run is over or unknown. An adopted job is ended if the
        reason is `cancelled`, and otherwise goes back on hold.
        """

    def join(self, node: str, offer: Offer) -> str:
        """Return a shell script that makes a machine this node, for runs that name it alone."""

    def remove(self, node: str) -> None:
        """Forget a rented node, whose machine is gone or going. What ran there is lost."""

    def tidy(self, runs: Collection[Run]) -> None:
        """Stop and remove whatever this installation started in this pool, other than `runs`.

        Remove only what the previous call found stray too: a leader may have been deposed in
        mid-call.
        """

    def release_held(self) -> Sequence[str]:
        """Release every marked job that is held, to the pool's own nodes. Return their ids."""

    def close(self) -> None:
        """End its threads and connections. What runs on the cluster goes on."""


@runtime_checkable
class TellsJobs(Protocol):
    """An engine with this method shows burstlane's words where a job's owner looks."""

    def tell(self, notes: Mapping[str, str]) -> None:
        """Show each note on the native job with that id. Most are the same as at the last call."""


@runtime_checkable
class JudgesJobs(Protocol):
    """An engine that gives native jobs their `terms` also has these methods."""

    def endings(self, jobs: Collection[str]) -> Mapping[str, NativeEnding]:
        """Return how these jobs ended, leaving out any that has not or that nobody remembers."""

    def history(self, since: float, until: float) -> Sequence[NativeUse] | None:
        """Return every use in this period from the cluster's accounts, or None if it keeps none."""

    def cancel_jobs(self, jobs: Collection[str]) -> None:
        """End these native jobs."""

    def hand_back(self, job: str) -> None:
        """Release a marked job to the pool's own nodes for good, unless the hold is not ours."""
