"""This module checks what an attempt's supervisor reports, and turns it into events."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from burstlane.model import events
from burstlane.model.events import MemberMeasured, ReplicaReady
from burstlane.model.wire.nodes import StopReason
from burstlane.model.wire.replica_urls import checked_url

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, lt=2**63)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Words = Annotated[str, Field(max_length=2000)]


class SupervisorReport(BaseModel):
    """This is one report from a supervisor. Its `kind` says which other fields count."""

    model_config = ConfigDict(allow_inf_nan=False)

    number: _Count
    at: float = Field(ge=0)
    kind: Literal["placed", "started", "checkpoint", "warning", "ready", "reading", "exit"]
    nodes: tuple[Annotated[str, Field(max_length=300)], ...] = Field((), max_length=1024)
    phases: dict[Literal["code", "weights", "packages", "setup"], _Amount] = {}
    step: _Count | None = None
    total_steps: _Count | None = None
    stall_s: float | None = Field(None, ge=0)
    size: _Count | None = None
    message: _Words = ""
    code: int | None = Field(None, ge=0, le=255)
    stopped: StopReason | None = None
    error: _Words | None = None
    output_bytes: _Count | None = None
    output_files: _Count | None = None
    url: Annotated[_Words, AfterValidator(checked_url)] = ""
    gated: bool = False
    seconds: _Amount = 0
    gpu: _Share | None = None
    cpu: _Share | None = None
    memory: _Share | None = None
    waiting: _Amount | None = None
    running: _Amount | None = None
    p95_s: _Amount | None = None
    tasks: _Count = 0
    task_seconds: _Amount = 0
    busy: bool = False
    cpus: _Amount | None = None
    memory_bytes: _Count | None = None
    gpu_memory: _Count | None = None
    gpu_memory_total: _Count | None = None

    def event(self, attempt: str, rank: int, now: float) -> events.Event:
        """Return the report as an event, dated no later than `now`."""
        at = min(self.at, now)  # A node's clock may run ahead of ours.
        if self.kind == "placed":
            return events.AttemptPlaced(at, attempt, self.nodes)
        if self.kind == "started":
            return events.MemberStarted(at, attempt, rank, tuple(self.phases.items()))
        if self.kind == "checkpoint":
            return events.Checkpointed(
                at, attempt, self.step, self.total_steps, self.stall_s, self.size
            )
        if self.kind == "ready":
            return ReplicaReady(at, attempt, self.url, self.gated)
        if self.kind == "reading":
            use, engine = (
                (self.gpu, self.cpu, self.memory),
                (self.waiting, self.running, self.p95_s),
            )
            done = (self.tasks, self.task_seconds, self.busy)
            return MemberMeasured(
                *(at, attempt, rank, self.seconds, *use, *engine, *done),
                cpus=self.cpus,
                memory_bytes=self.memory_bytes,
                gpu_memory=self.gpu_memory,
                gpu_memory_total=self.gpu_memory_total,
            )
        if self.kind == "warning":
            return events.AttemptWarned(at, attempt, self.message)
        return events.MemberExited(
            at,
            attempt,
            rank,
            self.code,
            self.stopped,
            self.error,
            self.output_bytes,
            self.output_files,
        )
