"""These are the API's replies to `nodes release` and `recover`."""

from typing_extensions import TypedDict


class ReleaseView(TypedDict):
    """This lists the nodes that were released, and what could not be."""

    released: list[str]
    errors: dict[str, str]  # by pool or node


class FoundNode(TypedDict):
    """A cloud has this machine with burstlane's tags."""

    id: str
    pool: str
    installation: str
    team: str | None
    job: str | None
    checkpoint: str | None
    state: str  # running, ended, deleted, or not ours


class FoundJob(TypedDict):
    """A store holds traces of this job."""

    id: str
    name: str
    team: str
    checkpoints: dict[str, str]  # by task
    state: str  # recoverable, resubmitted, or left
    why: str | None


class RecoverView(TypedDict):
    """This lists what `recover` found in the clouds and stores, and what it did with each."""

    nodes: list[FoundNode]
    jobs: list[FoundJob]
    errors: dict[str, str]
