"""This module launches all of a gang or none of it, on clouds that make one machine at a time.

Some clouds accept a machine now and say later whether it was made. Waiting for that would hold up
the pool's other calls for minutes. So every member is requested at once, and while any is undecided
the launch has an unknown outcome, which the controller retries.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from burstlane.clouds.cloud import (
    CloudError,
    CredentialsError,
    Launch,
    LaunchRefusedError,
    Machine,
    NotSentError,
)
from burstlane.model.wire.nodes import BootSpec

_PAUSES_S = (0, 0.01, 0.1, 0.5)


class LaunchPendingError(CloudError):
    """Nothing is wrong: the cloud is still creating a machine. It is asked again in `retry_s`."""

    def __init__(self, message: str, retry_s: float = 3) -> None:
        super().__init__(message)
        self.retry_s = retry_s


class NeverRequestedError(Exception):
    """The cloud knows nothing of a machine that may not be created any more."""


# It takes one member a step further, and returns its machine, or None while that is undecided. It
# may request the machine only if its second argument is true, and otherwise raises
# NeverRequestedError for one that the cloud does not know. It raises LaunchRefusedError once that
# one machine certainly is not coming.
Advance = Callable[[BootSpec, bool], Machine | None]


@contextmanager
def before_any_request() -> Iterator[None]:
    """Wrap the first look-up of a launch, so that a cloud that is away is soon passed over."""
    try:
        yield
    except CloudError as error:
        raise NotSentError(str(error)) if type(error) is CloudError else error from None


def launch_gang(
    launch: Launch, advance: Advance, terminate: Callable[[str], None]
) -> list[Machine]:
    """Return the gang's machines. If any member is refused, delete the others and raise that.

    Raises LaunchPendingError while the cloud has not decided about some member.
    """
    gang = _Gang(launch, advance)
    for pause_s in _PAUSES_S:
        time.sleep(pause_s)
        gang.advance_all()
        if not gang.undecided:
            break
    else:
        names = ", ".join(boot["node"] for boot in gang.undecided[:3])
        raise LaunchPendingError(f"The cloud is still creating {names}.")
    if gang.refusal is None:
        return [gang.made[boot["node"]] for boot in launch.boots]
    undone = _undo(gang.made.values(), terminate)
    raise LaunchRefusedError(gang.refusal.cause, str(gang.refusal), undone)


def launch_gang_at_once(
    launch: Launch,
    existing: Iterable[Machine],
    create: Callable[[BootSpec], Machine],
    terminate: Callable[[str], None],
) -> list[Machine]:
    """Do as `launch_gang` does, on a cloud whose reply to a request is the machine itself.

    `existing` is what an earlier try is seen to have made. `create` has to be idempotent by itself
    too, since a listing lags. It raises LaunchRefusedError if that machine is sure not to exist.
    """
    names = [boot["node"] for boot in launch.boots]
    made = {machine.node: machine for machine in existing if machine.node in names}
    if len(made) == len(names):
        return [made[name] for name in names]

    def advance(boot: BootSpec, may_create: bool) -> Machine:
        if boot["node"] in made:
            return made[boot["node"]]
        if any(machine.ended_at is not None for machine in made.values()):
            raise _member_ended()
        if not may_create:
            raise NeverRequestedError
        return create(boot)

    return launch_gang(launch, advance, terminate)


class _Gang:
    """The progress of one launch: the members that are made, undecided or refused."""

    def __init__(self, launch: Launch, advance: Advance) -> None:
        self._advance = advance
        self._has_begun = False
        self.undecided = list(launch.boots)
        self.made: dict[str, Machine] = {}
        self.refusal: LaunchRefusedError | None = None

    def advance_all(self) -> None:
        """Take each undecided member a step further."""
        self.undecided = [boot for boot in self.undecided if not self._advance_one(boot)]

    def _advance_one(self, boot: BootSpec) -> bool:
        """Take one member a step further, and return whether it is now decided."""
        has_time = time.time() < boot["lease_end"] - boot["drain_s"]
        try:
            machine = self._advance(boot, has_time and self.refusal is None)
        except NeverRequestedError:
            self._refuse(LaunchRefusedError("expired", "the lease ran out before the launch"))
            return True
        except LaunchRefusedError as refusal:
            self._refuse(refusal)
            return True
        except (CredentialsError, NotSentError) as error:
            # The controller would take this to mean that nothing was made.
            raise CloudError(str(error)) if self._has_begun else error from None
        self._has_begun = True
        if machine is None:
            return False
        self.made[boot["node"]] = machine
        if machine.ended_at is not None:
            self._refuse(_member_ended())
        return True

    def _refuse(self, refusal: LaunchRefusedError) -> None:
        self.refusal = self.refusal or refusal


def _member_ended() -> LaunchRefusedError:
    """Return the refusal for a member that was reclaimed, or deleted by a try that was cut off."""
    return LaunchRefusedError("no-capacity", "a node ended during its launch")


def _undo(made: Iterable[Machine], terminate: Callable[[str], None]) -> list[Machine]:
    """Delete these machines, and return them as ended.

    If this fails, the launch's outcome is unknown, and the controller sends it again.
    """
    undone = []
    for machine in made:
        if machine.ended_at is None:
            try:
                terminate(machine.id)
            except CredentialsError as error:
                # The controller would take that to mean that nothing was made.
                raise CloudError(str(error)) from None
            machine = replace(machine, ended_at=time.time(), end_reason="released")
        undone.append(machine)
    return undone
