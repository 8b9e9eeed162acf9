"""The replies of `nodes release` and `recover`."""

from typing_extensions import TypedDict


class ReleaseView(TypedDict):
    released: list[str]
    errors: dict[str, str]  # by pool or node


class FoundNode(TypedDict):
    id: str
    pool: str
    installation: str
    team: str | None
    job: str | None
    checkpoint: str | None
    state: str  # running, ended, deleted, or not ours


class FoundJob(TypedDict):
    id: str
    name: str
    team: str
    checkpoints: dict[str, str]  # by task
    state: str  # recoverable, resubmitted, or left
    why: str | None


class RecoverView(TypedDict):
    nodes: list[FoundNode]
    jobs: list[FoundJob]
    errors: dict[str, str]
