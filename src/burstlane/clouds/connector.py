"""This module says what `connect` and `disconnect` need from a cloud, and what the clouds'
connectors share.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol, TypeVar

from burstlane.clouds.cloud import CloudError, Finding, ThrottledError
from burstlane.clouds.registry import install_hint, real_providers
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import InputError, near_miss

# Keys of a pool, as they are written in the config.
Keys = Mapping[str, Any]
Answer = TypeVar("Answer")

# On all that `connect` creates, so that `disconnect` removes nothing else.
CONNECTED_TAG = "burstlane-connected"
# A new role, or a newly enabled API, can take minutes to reach all of a cloud's services.
PATIENCE_S = 300
_LONGEST_PAUSE_S = 10


class Login(NamedTuple):
    """Who the credentials belong to, and the keys that make a server use the same account."""

    who: str
    keys: Keys


class CloudResource(Protocol):
    """One thing that a direct pool needs in its cloud. Every call is safe to repeat."""

    @property
    def description(self) -> str:
        """Return what it is, and its name."""

    @property
    def cost(self) -> str: ...

    @property
    def holds_data(self) -> bool:
        """Return whether removing it would delete users' files."""

    def exists(self) -> bool: ...

    def create(self) -> Keys:
        """Create it, or finish what an earlier run began. Return the pool's keys that name it."""

    def remove(self) -> None:
        """Remove whatever there is of it."""


class Connector(Protocol):
    """Sets up one pool in its cloud. A descriptor names the class, and making one calls nothing."""

    # The names of the environment variables that hold this cloud's credentials begin so.
    variable_prefixes: tuple[str, ...]

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None: ...

    def sign_in(self) -> Login:
        """Find the credentials, and prove that they work."""

    def parts(self) -> Sequence[CloudResource]:
        """Return what the pool needs, in the order of creation. What it brings is left out."""

    def check(self, missing: Sequence[CloudResource]) -> Sequence[Finding]:
        """Check the GPU quota, and the rights to create these parts and to rent machines."""

    def machines(self) -> Sequence[str]:
        """Return the names of the machines that still use the parts."""


def connectable_clouds() -> dict[str, str]:
    """Return the reference to the connector of each installed cloud that has one, by name."""
    providers = real_providers().items()
    return {name: provider.connector for name, provider in providers if provider.connector}


def connector_class(cloud: str) -> type[Connector]:
    """Import the cloud's connector. Raise InputError if it has none, or if its SDK is missing."""
    if cloud not in (connectors := connectable_clouds()):
        raise InputError(f"There is no cloud {cloud[:40]!r}. {near_miss(cloud, connectors)}")
    try:
        found: type[Connector] = resolve_name(connectors[cloud])
    except ModuleNotFoundError as error:
        problem = f"Connecting to {cloud} needs the module {error.name}."
        raise InputError(f"{problem} {install_hint(cloud)}") from None
    return found


def resource_name(pool: CloudPool) -> str:
    """Return the name of what is created for a pool. Its mark keeps colleagues' pools apart."""
    return f"burstlane-{pool.region}-{pool.connected}"


def with_fix(error: CloudError, fix: str) -> str:
    """Return an error's cause, with another fix in place of its last sentence."""
    return f"{str(error).rpartition('. ')[0]}. {fix}"


class UnfinishedError(CloudError):
    """The cloud has accepted a change, and is still making it."""


def wait_until(is_done: Callable[[], bool], what: str, patience_s: float = PATIENCE_S) -> None:
    def look() -> None:
        if not is_done():
            raise UnfinishedError(f"The cloud is still busy with {what}. Try again in a minute.")

    patiently(look, lambda error: isinstance(error, UnfinishedError), patience_s)


def patiently(
    call: Callable[[], Answer],
    is_temporary: Callable[[CloudError], bool] = lambda error: False,
    patience_s: float = PATIENCE_S,
) -> Answer:
    """Repeat a call while the cloud throttles it, or has yet to learn of something new."""
    waited_s, pause_s = 0.0, 0.5
    while True:
        try:
            return call()
        except CloudError as error:
            may_pass = isinstance(error, ThrottledError) or is_temporary(error)
            if not may_pass or waited_s >= patience_s:
                raise
        time.sleep(pause_s)
        waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, _LONGEST_PAUSE_S)
