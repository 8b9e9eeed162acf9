"""All of a gang or none, on clouds that accept a machine now and say later whether it was made.

Waiting there would hold up the pool's other calls for minutes. So every member is asked for at
once, and while any is undecided the launch has an unknown outcome, which the controller retries.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from burstlane.clouds.cloud import (
    CloudError,
    CredentialsError,
    Launch,
    LaunchRefusedError,
    Machine,
    NotSentError,
)
from burstlane.clouds.gangs import undo
from burstlane.model.wire.nodes import BootSpec

_PAUSES_S = (0, 0.01, 0.1, 0.5)


class LaunchPendingError(CloudError):
    """Nothing is wrong: the cloud is still at work."""


class NeverAskedError(Exception):
    """The cloud knows nothing of a machine that may not be created any more."""


# Takes one member a step further; None means undecided. It asks for the machine only if its second
# argument allows, and raises LaunchRefusedError once that one machine certainly is not coming.
Advance = Callable[[BootSpec, bool], Machine | None]


@contextmanager
def before_asking() -> Iterator[None]:
    """Around the first look for a machine, so that a cloud that is away is soon passed over."""
    try:
        yield
    except CloudError as error:
        raise NotSentError(str(error)) if type(error) is CloudError else error from None


def launch_slowly(launch: Launch, advance: Advance, end: Callable[[str], None]) -> list[Machine]:
    gang = _Gang(launch, advance)
    for pause_s in _PAUSES_S:
        time.sleep(pause_s)
        gang.look()
        if not gang.undecided:
            break
    else:
        names = ", ".join(boot["node"] for boot in gang.undecided[:3])
        raise LaunchPendingError(f"The cloud is still creating {names}.")
    if gang.refusal is None:
        return [gang.made[boot["node"]] for boot in launch.boots]
    undone = undo(gang.made.values(), end)
    raise LaunchRefusedError(gang.refusal.cause, str(gang.refusal), undone)


class _Gang:
    def __init__(self, launch: Launch, advance: Advance) -> None:
        self._advance = advance
        self._has_begun = False
        self.undecided = list(launch.boots)
        self.made: dict[str, Machine] = {}
        self.refusal: LaunchRefusedError | None = None

    def look(self) -> None:
        self.undecided = [boot for boot in self.undecided if not self._is_decided(boot)]

    def _is_decided(self, boot: BootSpec) -> bool:
        has_time = time.time() < boot["lease_end"] - boot["drain_s"]
        try:
            machine = self._advance(boot, has_time and self.refusal is None)
        except NeverAskedError:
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
            # It was reclaimed, or an earlier try was cut off while undoing the gang.
            self._refuse(LaunchRefusedError("no-capacity", "a node ended during its launch"))
        return True

    def _refuse(self, refusal: LaunchRefusedError) -> None:
        self.refusal = self.refusal or refusal
