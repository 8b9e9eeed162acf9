"""What burstlane needs from an engine. Every call may block, fail, or be made twice.

One pool's calls are made one at a time, and each has to give up within a minute or so.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer, Shape
from burstlane.model.survey import Survey
from burstlane.model.wire.nodes import MemberSpec, StopReason

# After a command's grace period, its supervisor still has to store what it saved.
WIND_DOWN_S = 30


class OrderRefusedError(BurstlaneError):
    """Nothing was started, and a retry would not help. The attempt fails with these words."""


class Run(NamedTuple):
    """An attempt as its engine knows it."""

    # The idempotency key, unique in the installation: up to 50 of a-z, 0-9, `.` and `-`.
    key: str
    team: str
    size: int
    # A node for each rank, or none if the engine is to choose among the pool's own.
    # On a shared pool these are always rented nodes, and the ranks may take them in any order.
    nodes: tuple[str, ...] = ()
    # The `NativeJob.id` of an adopted job, which runs as it is, with no supervisor.
    adopted: str | None = None


class Mount(NamedTuple):
    """A path that has to mean the same inside a container as on the node."""

    path: str
    writable: bool


@dataclass(frozen=True)
class Order:
    run: Run
    name: str
    # What each member takes. No memory or disk means the engine's default.
    needs: Shape
    # One for each rank; none for an adopted job.
    members: Sequence[MemberSpec] = field(default=(), repr=False)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Where `run.nodes` is empty: those of the pool's own nodes that suit it.
    among: tuple[str, ...] = ()
    # The submitter's Unix user.
    user: str | None = None
    image: str | None = None
    mounts: tuple[Mount, ...] = ()
    grace_s: float = 30
    timeout_s: float | None = None

    def payload(self, wrapper: Sequence[str] = (), *, with_secrets: bool = True) -> str:
        """What `python -m burstlane.supervisor member FILE RANK` reads. Keep it private.

        Without the secrets in it, the supervisor asks the server for them.
        `wrapper` goes before each of the user's commands, to run it in a container. In it,
        `{scratch}:{scratch}` stands for the mounts of its workspace, and `{cache}` for its cache.
        """
        secrets = dict(self.secrets) if with_secrets else {}
        return json.dumps({"members": list(self.members), "secrets": secrets, "wrapper": wrapper})


class Engine(Protocol):
    """An owned pool and the rented nodes that join it. Entry point group: `burstlane.engines`."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        """Makes no call to the cluster, which may be down."""

    def survey(self, runs: Collection[Run]) -> Survey:
        """One batched, read-only look. Raises rather than show too little.

        It shows every run whose `start` has returned, until `tidy` or the engine forgets it.
        """

    def start(self, order: Order) -> None:
        """Queue it, or release the adopted job. Repeating a key starts nothing twice.

        The engine never restarts it. May raise OrderRefusedError.
        """

    def withdraw(self, run: Run) -> bool:
        """Take it out of the queue, or put an adopted job back on hold, unless it has begun.

        True if it has not begun and now never will, as when it is unknown or already withdrawn.
        """

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        """SIGTERM to its supervisors, and SIGKILL `WIND_DOWN_S` after the grace period.

        Returns at once, and succeeds if it is over or unknown. An adopted job is ended if the
        reason is `cancelled`, and otherwise goes back on hold.
        """

    def join(self, node: str, offer: Offer) -> str:
        """A shell script that makes a machine this node, closed to all but runs that name it."""

    def remove(self, node: str) -> None:
        """Forget a rented node, whose machine is gone or going. What ran there is lost."""

    def tidy(self, runs: Collection[Run]) -> None:
        """Stop and remove whatever this installation started in this pool, other than these.

        Only what the call before found stray too: a leader may have been deposed in mid-call.
        """

    def release_held(self) -> Sequence[str]:
        """Release every marked job that is held, to the pool's own nodes. Returns their ids."""

    def close(self) -> None:
        """End its threads and connections. What runs on the cluster goes on."""
