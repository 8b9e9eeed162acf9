"""This module defines and checks the workload file.

To add a key, give `WorkloadSpec` a field with a default and a docstring. The docstring becomes the
key's entry in the reference. If only some kinds take the key, annotate it with `OnlyFor`.
"""

import math
import re
from functools import cache
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from burstlane.model.errors import InputError
from burstlane.model.limits import MAX_TASKS
from burstlane.model.units import parse_duration
from burstlane.model.wire.gateway import (
    DEFAULT_CONCURRENCY,
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_MAX_QUEUE,
    DEFAULT_MAX_WAIT_S,
    DEFAULT_TIMEOUT_S,
)
from burstlane.model.workload.queues import QueueSpec
from burstlane.model.workload.serving import (
    Baseline,
    KnownEvent,
    Replicas,
    ScalingRules,
    Slo,
    UrlPath,
)
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import (
    AbsolutePath,
    Cpus,
    Duration,
    GpuSet,
    Money,
    Name,
    PositiveDuration,
    Several,
    Size,
    Speed,
    Text,
    Variable,
    choice,
)

_Kind = Literal["job", "service", "worker"]
_Type = Literal[
    "training", "evaluation", "batch-inference", "sweep", "preprocessing", "inference", "agent"
]
_Stage = Literal["experiment", "fine-tune", "production"]
_Latency = Literal["tolerant", "sensitive", "critical"]
_Market = Literal["auto", "spot", "on-demand"]

Kind = Annotated[_Kind, choice(*get_args(_Kind))]
WorkType = Annotated[_Type, choice(*get_args(_Type))]
Stage = Annotated[_Stage, choice(*get_args(_Stage))]
Latency = Annotated[_Latency, choice(*get_args(_Latency))]
MarketWish = Annotated[_Market, choice(*get_args(_Market))]

_USUAL_TYPES = {"service": "inference", "worker": "agent"}


class OnlyFor:
    """This marker, in a key's annotation, names the only kinds of workload that take the key."""

    def __init__(self, *kinds: _Kind) -> None:
        self.kinds = kinds


def _checkpoint(value: Any) -> str | float:
    word = str(value).strip().lower()
    if word in ("auto", "true", "yes", "on"):
        return "auto"
    if word in ("none", "false", "no", "off"):
        return "none"
    try:
        return parse_duration(word) or "none"
    except InputError:
        raise InputError(f"{word[:60]!r} is not `none`, `auto` or an interval like 10m.") from None


Checkpoint = Annotated[
    Literal["none", "auto"] | float,
    PlainValidator(_checkpoint),
    WithJsonSchema({"type": ["string", "number", "boolean"], "examples": ["auto", "none", "10m"]}),
]


def _is_inside_its_folder(path: str) -> bool:
    parsed = PurePosixPath(path)
    return 0 < len(path.strip()) <= 1000 and not parsed.is_absolute() and ".." not in parsed.parts


class Sidecar(Section):
    """A CPU process that runs beside the command on each node, as long as the attempt does."""

    name: Name | None = None
    run: Text
    cpus: Cpus = 1
    memory: Size = 0
    env: dict[Variable, Text] = Field(default_factory=dict)


class WorkloadSpec(Section):
    """A burstlane workload."""

    kind: Kind = "job"
    name: Name | None = None
    """By default, the file's name."""
    team: Name | None = None
    """May be left out where there is only one team."""
    type: WorkType = "training"
    stage: Stage = "experiment"
    latency: Latency = "tolerant"
    """`sensitive` stays in home's country; `critical` never bursts."""
    run: Text
    """A shell script, run in a copy of this file's folder. It stops at the first failure."""
    image: Text | None = None
    environment: Text | None = None
    """A conda or virtual environment on this machine. It is packed, and active where `run` runs."""
    requirements: Several[Text] = Field(default=(), max_length=1000)
    """Python packages, or a requirements.txt or pyproject.toml. Each node installs them once."""
    setup: Text | None = None
    """A shell script that fills $BURSTLANE_SETUP_DIR. A node reuses it if its inputs are equal."""
    paths: Several[AbsolutePath] = ()
    """What it needs to see on its nodes. A pool without them in its `mounts` is ruled out."""
    env: dict[Variable, Text] = Field(default_factory=dict, max_length=1000)
    secrets: Several[Variable] = ()
    """Variables whose values the server holds."""
    gpus: Several[GpuSet] = ()
    """For each node. A list gives alternatives."""
    gpu_memory: Size = 0
    cpus: Cpus | None = None
    """For each node. By default the GPUs' share of the node, or 1 without GPUs."""
    memory: Size | None = None
    disk: Size = 0
    nodes: int = Field(default=1, ge=1, le=1024)
    sidecars: tuple[Sidecar, ...] = Field(default=(), max_length=16)
    datasets: Several[Name] | None = None
    """What it reads. `[]` says none; with no key, the team's default tier applies."""
    accept_views: bool = False
    """Whether a dataset's minimised view will do where the dataset itself is not."""
    tier: Name | None = None
    """Tightens the datasets' tiers."""
    outputs: Annotated[Several[Text] | None, OnlyFor("job")] = Field(default=None, max_length=100)
    """The paths or patterns in its folder to keep. By default, all that it made or changed."""
    output_size: Size = 0
    """An estimate for each task, to price the transfer out."""
    checkpoint: Annotated[Checkpoint, OnlyFor("job")] = "none"
    checkpoint_dir: Annotated[Text | None, OnlyFor("job")] = None
    """Where an unchanged script saves, inside its folder. Implies `checkpoint: auto`."""
    resume_from: Annotated[Name | None, OnlyFor("job")] = None
    """A job whose checkpoints it starts from, and whose tiers it takes on. Implies `checkpoint`."""
    duration: Annotated[PositiveDuration | None, OnlyFor("job")] = None
    """An estimate for each task; learnt from earlier runs when absent."""
    deadline: Annotated[PositiveDuration | None, OnlyFor("job")] = None
    """From submission."""
    market: MarketWish = "auto"
    max_cost: Money | None = None
    """The most that it may ever add to the cloud's bill. Work at home does not count."""
    shards: Annotated[int, OnlyFor("job")] = Field(default=1, ge=1, le=MAX_TASKS)
    sweep: Annotated[dict[Variable, Several[Text]], OnlyFor("job")] = Field(
        default_factory=dict, max_length=32
    )
    """One trial for each combination."""
    after: Several[Name] = ()
    """Workloads that have to succeed first, and whose outputs it reads."""
    retries: int = Field(default=0, ge=0, le=100)
    """For each task's own failures. Interruptions do not count."""
    timeout: PositiveDuration | None = None
    """For each attempt."""
    priority: int = Field(default=0, ge=-1_000_000, le=1_000_000)
    """Higher goes first."""
    grace: Duration = 30
    """From SIGTERM to SIGKILL."""
    io: Annotated[dict[Name, Speed], OnlyFor("job", "worker")] = Field(
        default_factory=dict, max_length=100
    )
    """What each task reads and writes over the config's `links`."""

    replicas: Annotated[Replicas | None, OnlyFor("service", "worker")] = None
    schedule: Annotated[tuple[KnownEvent, ...], OnlyFor("service", "worker")] = Field(
        default=(), max_length=100
    )
    queue: Annotated[QueueSpec | None, OnlyFor("worker")] = None

    health: Annotated[UrlPath | None, OnlyFor("service")] = None
    """A path that answers 2xx once the replica can serve. Without one, an open port will do."""
    metrics: Annotated[UrlPath, OnlyFor("service")] = "/metrics"
    """Where vLLM, TGI, llama.cpp or Triton has its Prometheus metrics."""
    public: Annotated[bool, OnlyFor("service")] = False
    """Whether callers need no token."""
    slo: Annotated[Slo | None, OnlyFor("service")] = None
    scaling: Annotated[ScalingRules | None, OnlyFor("service")] = None
    baseline: Annotated[Baseline | None, OnlyFor("service")] = None
    links: Annotated[Several[Name] | None, OnlyFor("service")] = Field(default=None, max_length=100)
    """The links that it depends on. By default, all those of the pools where it runs."""
    start_timeout: Annotated[PositiveDuration, OnlyFor("service")] = 1800
    """How long a replica's command may take to become healthy."""
    drain: Annotated[Duration, OnlyFor("service")] = 300
    """How long a replica that is to be removed may take to finish its requests."""
    concurrency: Annotated[int, OnlyFor("service")] = Field(
        default=DEFAULT_CONCURRENCY, ge=1, le=100_000
    )
    """The most requests that one replica is sent at once."""
    max_queue: Annotated[int, OnlyFor("service")] = Field(
        default=DEFAULT_MAX_QUEUE, ge=0, le=100_000
    )
    """How many requests may wait in each gateway. The rest get 429."""
    max_wait: Annotated[PositiveDuration, OnlyFor("service")] = DEFAULT_MAX_WAIT_S
    """How long one may wait for a busy replica."""
    request_timeout: Annotated[PositiveDuration, OnlyFor("service")] = DEFAULT_TIMEOUT_S
    """How long a replica may stay silent."""
    max_body: Annotated[Size, OnlyFor("service")] = DEFAULT_MAX_BODY_BYTES

    @model_validator(mode="before")
    @classmethod
    def _kind_implies_type(cls, data: Any) -> Any:
        kind = str(data.get("kind")).strip().lower() if isinstance(data, dict) else None
        if kind in _USUAL_TYPES and data.get("type") is None:
            return data | {"type": _USUAL_TYPES[kind]}
        return data

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        for key in sorted(self.model_fields_set & _KINDS_OF_KEYS.keys(), reverse=True):
            kinds = _KINDS_OF_KEYS[key]
            if self.kind not in kinds and getattr(self, key) not in (_default(key), {}):
                problem = f"this key is for a {' or a '.join(kinds)}, and this is a {self.kind}."
                raise KeyProblem((key,), f"{problem} Remove it, or change `kind`.")
        if self.kind == "worker" and self.queue is None:
            raise KeyProblem(("queue",), "a worker needs the queue that it follows. Add it.")
        if self.kind == "service" and "PORT" in self.env:
            raise KeyProblem(("env", "PORT"), "burstlane sets this variable. Listen on $PORT.")
        if not self.max_body:
            raise KeyProblem(("max_body",), "this would refuse every body. Give a size, like 1GB.")
        for index, event in enumerate(self.schedule):
            if event.replicas > self.most_replicas:
                problem = f"`replicas.max` is {self.most_replicas}. Raise it, or ask for fewer."
                raise KeyProblem(("schedule", index, "replicas"), problem)
        if self.queue and self.queue.secret and self.queue.secret not in self.secrets:
            self.__dict__["secrets"] = (*self.secrets, self.queue.secret)
        return self

    @property
    def kept(self) -> tuple[str, ...] | None:
        """The part of its working folder that is outputs, or None for all that it makes there."""
        return self.outputs if self.kind == "job" else ()

    @property
    def least_replicas(self) -> int:
        given = self.replicas.min if self.replicas else None
        return int(self.kind == "service") if given is None else given

    @property
    def most_replicas(self) -> int:
        given = self.replicas.max if self.replicas else None
        return given or max(
            self.least_replicas, len(self.baseline.urls if self.baseline else ()), 1
        )

    @model_validator(mode="before")
    @classmethod
    def _resuming_implies_checkpoints(cls, data: Any) -> Any:
        resumes = isinstance(data, dict) and (data.get("checkpoint_dir") or data.get("resume_from"))
        if resumes and not data.get("checkpoint"):
            return data | {"checkpoint": "auto"}
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.run.strip():
            raise KeyProblem(("run",), "give the command to run.")
        for name, values in self.sweep.items():
            if not values:
                raise KeyProblem(("sweep", name), "give at least one value.")
        if self.task_count > MAX_TASKS:
            problem = f"this makes {self.task_count:,} tasks; the limit is {MAX_TASKS:,}. Split it."
            raise KeyProblem(("sweep",), problem)
        if self.resume_from and self.checkpoint == "none":
            raise KeyProblem(("checkpoint",), "a job that resumes has checkpoints. Remove this.")
        if self.checkpoint_dir is not None and not _is_inside_its_folder(self.checkpoint_dir):
            problem = "name a folder inside the workload's own, such as `checkpoints`, or `.`."
            raise KeyProblem(("checkpoint_dir",), problem)
        for index, path in enumerate(self.outputs or ()):
            if not _is_inside_its_folder(path) or path.startswith(("$", "~", "!")):
                problem = "name a path inside the workload's folder, such as `model.pt` or `*.csv`."
                raise KeyProblem(("outputs", index), problem)
        for key in ("env", "sweep"):
            for name in getattr(self, key):
                if name.startswith("BURSTLANE_") or name == "CUDA_VISIBLE_DEVICES":
                    raise KeyProblem((key, name), "burstlane sets this variable. Remove it.")
        for key in ("gpus", "datasets", "after", "secrets", "paths"):
            if len(getattr(self, key) or ()) > 100:
                raise KeyProblem((key,), "list at most 100.")
        if self.gpu_memory and not any(gpus.number for gpus in self.gpus):
            raise KeyProblem(("gpu_memory",), "this needs `gpus` too, such as `gpus: 1`.")
        return self

    @property
    def task_count(self) -> int:
        return self.shards * math.prod(map(len, self.sweep.values()))

    def trial(self, index: int) -> dict[str, str]:
        """The sweep's values for a task. The last parameter changes fastest."""
        rest, values = index // self.shards, {}
        for name in reversed(self.sweep):
            rest, position = divmod(rest, len(self.sweep[name]))
            values[name] = self.sweep[name][position]
        return dict(reversed(values.items()))


_KINDS_OF_KEYS = {
    key: marker.kinds
    for key, field in WorkloadSpec.model_fields.items()
    for marker in field.metadata
    if isinstance(marker, OnlyFor)
}


@cache
def _default(key: str) -> Any:
    return WorkloadSpec.model_fields[key].default


def variable_suffix(name: str) -> str:
    """`claims-features` as it ends a variable's name: `CLAIMS_FEATURES`."""
    return re.sub(r"[^A-Z0-9]", "_", name.upper())


def plain_name(text: str) -> str:
    """The nearest valid name for a workload."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:63] or "job"
