"""This module defines and checks the workload file.

To add a key, give `WorkloadSpec` a field with a default and a docstring. The docstring becomes the
key's entry in the reference. If only some kinds take the key, annotate it with `OnlyFor`.
"""

import math
import re
from collections.abc import Iterable
from functools import cache
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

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
from burstlane.model.workload.remote import MAX_INPUTS, parse_remote_url
from burstlane.model.workload.routine import Cron, Notify
from burstlane.model.workload.serving import (
    Baseline,
    KnownEvent,
    ModelName,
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
from burstlane.model.yaml.tree import KeyPath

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


def _python_version(value: str) -> str:
    if not re.fullmatch(r"3\.([89]|[1-9]\d)(\.\d{1,2})?", value):
        raise InputError(f"{value[:20]!r} is not a Python from 3.8 on. Write one like 3.12.")
    return value


DataUrl = Annotated[Text, AfterValidator(lambda text: str(parse_remote_url(text)))]


def _is_inside_its_folder(path: str) -> bool:
    parsed = PurePosixPath(path)
    return 0 < len(path.strip()) <= 1000 and not parsed.is_absolute() and ".." not in parsed.parts


class Sidecar(Section):
    """A sidecar is a CPU process that runs beside the command on each node until the
    command ends.
    """

    name: Name | None = None
    """The sidecar goes by this name in the logs."""
    run: Text
    """The sidecar runs this shell script."""
    cpus: Cpus = 1
    """The sidecar needs this many CPUs, which count towards the fit on a node."""
    memory: Size = 0
    """The sidecar needs this much memory, which counts towards the fit on a node."""
    env: dict[Variable, Text] = Field(default_factory=dict)
    """These environment variables are set for the sidecar."""


class WorkloadSpec(Section):
    """This file describes a workload: what to run, what it needs, and where it may go."""

    kind: Kind = "job"
    """A `job` runs until it ends. A `service` answers HTTP requests, and a `worker` takes messages
    from a queue; both run as replicas until they are cancelled.
    """
    name: Name | None = None
    """Commands find the workload by this name, which by default is the file's. Names may repeat,
    and commands then take the newest workload.
    """
    team: Name | None = None
    """This team owns the workload and pays for it. It may be left out where there is only
    one team.
    """
    type: WorkType = "training"
    """This says what sort of work it is. Lanes can match on it, and costs can be broken down by it.
    The default is `inference` for a service and `agent` for a worker.
    """
    stage: Stage = "experiment"
    """This says how far along the work is. Lanes can match on it."""
    latency: Latency = "tolerant"
    """`tolerant` work may run anywhere. `sensitive` work stays in the country of its lane's first
    owned pool, and `critical` work never bursts.
    """
    run: Text
    """This bash script runs in a copy of the workload's folder. It stops at the first command that
    fails.
    """
    workdir: Text | None = None
    """This folder on your machine is sent, in place of the file's own. A relative path starts at
    the file. Files that other keys name, such as `requirements`, are looked for in it.
    """
    image: Text | None = None
    """The command runs in this container image. The local engine runs no containers."""
    environment: Text | None = None
    """This conda or virtual environment on your machine is packed and sent along, and is active
    when `run` runs.
    """
    python: Annotated[Text, AfterValidator(_python_version)] | None = None
    """The command gets a virtual environment with this version of Python, such as `3.12`. A node
    that lacks it downloads it.
    """
    requirements: Several[Text] = Field(default=(), max_length=1000)
    """Each node installs these Python packages once. Give a list of them, a requirements.txt or a
    pyproject.toml.
    """
    setup: Text | None = None
    """This shell script prepares a node by filling $BURSTLANE_SETUP_DIR. A node reuses the result
    while the script's inputs stay the same.
    """
    paths: Several[AbsolutePath] = ()
    """The workload needs to see these folders on its nodes. A pool that lacks them in its `mounts`
    is ruled out.
    """
    env: dict[Variable, Text] = Field(default_factory=dict, max_length=1000)
    """These environment variables are set for the command. Their values arrive as written."""
    secrets: Several[Variable] = ()
    """These variables are set from the team's secrets, which `burstlane secret set` stores. Their
    values are masked in logs.
    """
    gpus: Several[GpuSet] = ()
    """Each node needs these GPUs, such as `1`, `A100:2` or `A100-80GB`. A list gives
    alternatives.
    """
    gpu_memory: Size = 0
    """Each GPU needs at least this much memory."""
    cpus: Cpus | None = None
    """Each node needs this many CPUs. By default the workload gets its GPUs' share of the node, or
    1 CPU if it has no GPUs. The local engine counts CPUs but does not enforce them.
    """
    memory: Size | None = None
    """Each node needs this much memory. By default the workload gets its GPUs' share of the node.
    The local engine counts memory but does not enforce it.
    """
    disk: Size = 0
    """Each node needs this much disk space."""
    nodes: int = Field(default=1, ge=1, le=1024)
    """Each task runs on this many nodes at once, as a gang: all start or none does, and if one ends
    badly all are stopped.
    """
    sidecars: tuple[Sidecar, ...] = Field(default=(), max_length=16)
    """These processes run beside the command on each node."""
    datasets: Several[Name] | None = None
    """The workload reads these datasets, and has to stay inside their tiers. `[]` says that it
    reads none. Without the key, the team's default tier applies.
    """
    inputs: dict[Name, DataUrl] = Field(default_factory=dict, max_length=MAX_INPUTS)
    """Each node fetches these `s3://`, `gs://`, `az://` or `hf://` URLs with the team's secrets,
    and caches them. Each one's path is in $BURSTLANE_INPUT_<NAME>.
    """
    accept_views: bool = False
    """If true, the workload gets a dataset's minimised view in pools that have no copy of the
    dataset itself. A task that has once run with the whole dataset stays inside that dataset's
    tier.
    """
    tier: Name | None = None
    """The workload has to stay inside this tier, as well as those of its datasets."""
    outputs: Annotated[Several[Text] | None, OnlyFor("job")] = Field(default=None, max_length=100)
    """These paths or patterns in a job's folder are kept as its outputs. By default all that it
    made or changed is kept. One entry may be a bucket's URL, to which each task that succeeds also
    sends them.
    """
    output_size: Size = 0
    """Each task is expected to write this much output. The transfer out of a cloud is priced from
    it.
    """
    checkpoint: Annotated[Checkpoint, OnlyFor("job")] = "none"
    """`auto`, or an interval such as `10m`, says that a job saves checkpoints and can resume from
    them after an interruption.
    """
    pausable: Annotated[bool, OnlyFor("job")] = True
    """In a lane with a `delay_cost`, a job that checkpoints may be paused or brought home to save
    rent. With `false` it is left to run.
    """
    checkpoint_dir: Annotated[Text | None, OnlyFor("job")] = None
    """A job's script saves its checkpoints in this folder, which lies inside its own and may be
    `.`. This implies `checkpoint: auto`.
    """
    resume_from: Annotated[Name | None, OnlyFor("job")] = None
    """A job starts from the checkpoints of this earlier job, and takes on its tiers. This implies
    `checkpoint: auto`.
    """
    duration: Annotated[PositiveDuration | None, OnlyFor("job")] = None
    """Each task of a job is expected to take this long. By default it is learnt from the team's
    earlier runs of that name; with none, one hour is assumed.
    """
    deadline: Annotated[PositiveDuration | None, OnlyFor("job")] = None
    """A job should have finished this long after it was submitted."""
    market: MarketWish = "auto"
    """Rented nodes come only from this market. With `auto`, burstlane chooses by the
    expected cost.
    """
    max_cost: Money | None = None
    """The workload may add at most this much to the cloud's bill. Work in owned pools does not
    count.
    """
    shards: Annotated[int, OnlyFor("job")] = Field(default=1, ge=1, le=MAX_TASKS)
    """A job is split into this many tasks. Each finds its number, from 0, in $BURSTLANE_SHARD."""
    sweep: Annotated[dict[Variable, Several[Text]], OnlyFor("job")] = Field(
        default_factory=dict, max_length=32
    )
    """A job runs one trial for each combination of these variables' values."""
    trials: Annotated[
        tuple[Annotated[dict[Variable, Text], Field(max_length=32)], ...], OnlyFor("job")
    ] = Field(default=(), max_length=MAX_TASKS)
    """A job runs one trial for each of these sets of variables, such as `{lr: 1e-4, batch: 32}`.
    With `sweep` too, each set is tried with each combination.
    """
    max_parallel: Annotated[int | None, OnlyFor("job")] = Field(default=None, ge=1, le=MAX_TASKS)
    """At most this many of a job's trials or shards run at once. They start in order."""
    after: Several[Name] = ()
    """These workloads have to succeed before this one starts, and it can read their outputs."""
    despite_failures: bool = False
    """If true, the workload also starts when one in `after` has failed, with the outputs of the
    tasks that did succeed. A cancelled one still ends it.
    """
    cron: Annotated[Cron | None, OnlyFor("job")] = None
    """A job's file is submitted at these times, such as `"0 2 * * *"` or `"@daily"`, in the
    config's `time_zone`.
    """
    notify: Annotated[Notify, OnlyFor("job")] = Notify()
    """These ends of a job are announced to the team's channels. By default a failure is."""
    retries: int = Field(default=0, ge=0, le=100)
    """A task that fails or times out is run again up to this many times. Interruptions do not
    count.
    """
    timeout: PositiveDuration | None = None
    """An attempt is stopped after running for this long. Its exit code is then 124."""
    priority: int = Field(default=0, ge=-1_000_000, le=1_000_000)
    """Work with a higher priority goes first, and then older work. Between teams, their shares
    count too.
    """
    grace: Duration = 30
    """A command that is told to stop has this long between SIGTERM and SIGKILL."""
    io: Annotated[dict[Name, Speed], OnlyFor("job", "worker")] = Field(
        default_factory=dict, max_length=100
    )
    """Each task of a job or a worker needs this much bandwidth on the config's `links`, such as
    `{nfs: 200MB/s}`.
    """

    replicas: Annotated[Replicas | None, OnlyFor("service", "worker")] = None
    """A service or a worker runs as this many replicas: one number, or `min` and `max`."""
    schedule: Annotated[tuple[KnownEvent, ...], OnlyFor("service", "worker")] = Field(
        default=(), max_length=100
    )
    """A service or a worker has extra replicas ready for these spikes, which are known
    beforehand.
    """
    queue: Annotated[QueueSpec | None, OnlyFor("worker")] = None
    """A worker takes its messages from this queue, and is scaled by its length."""

    model: Annotated[Several[ModelName], OnlyFor("service")] = Field(default=(), max_length=100)
    """The gateway's shared `/v1` sends a service the requests whose `model` is one of these names.
    No two services can share a name.
    """
    warm: Annotated[int, OnlyFor("service")] = Field(default=0, ge=0, le=100)
    """A service keeps this many replicas ready on rented nodes, beside `replicas.min`, so that a
    spike waits for no start. They are paid for day and night, within the team's budget.
    """
    health: Annotated[UrlPath | None, OnlyFor("service")] = None
    """A service's replica is ready once this path answers with 2xx. Without the key, an open port
    will do.
    """
    metrics: Annotated[UrlPath, OnlyFor("service")] = "/metrics"
    """A service's vLLM, SGLang, TGI, llama.cpp or Triton has its Prometheus metrics at this path,
    on $PORT or on $BURSTLANE_METRICS_PORT.
    """
    public: Annotated[bool, OnlyFor("service")] = False
    """If true, callers of a service need no token."""
    slo: Annotated[Slo | None, OnlyFor("service")] = None
    """A service is scaled to meet this latency target."""
    scaling: Annotated[ScalingRules | None, OnlyFor("service")] = None
    """These rules say when a service adds and removes replicas."""
    baseline: Annotated[Baseline | None, OnlyFor("service")] = None
    """A service also sends requests to these replicas, which the team runs itself."""
    links: Annotated[Several[Name] | None, OnlyFor("service")] = Field(default=None, max_length=100)
    """A service depends on these of the config's `links`. By default it depends on all those of the
    pools where it runs.
    """
    start_timeout: Annotated[PositiveDuration, OnlyFor("service")] = 1800
    """A service's replica may take this long from its command's start to its first good health
    check.
    """
    drain: Annotated[Duration, OnlyFor("service")] = 300
    """A service's replica that is being removed may take this long to finish its requests."""
    concurrency: Annotated[int, OnlyFor("service")] = Field(
        default=DEFAULT_CONCURRENCY, ge=1, le=100_000
    )
    """A service's replica is sent at most this many requests at once."""
    max_queue: Annotated[int, OnlyFor("service")] = Field(
        default=DEFAULT_MAX_QUEUE, ge=0, le=100_000
    )
    """This many of a service's requests may wait in each gateway. Any more get status 429."""
    max_wait: Annotated[PositiveDuration, OnlyFor("service")] = DEFAULT_MAX_WAIT_S
    """A service's request may wait this long in the gateway while all replicas are busy."""
    request_timeout: Annotated[PositiveDuration, OnlyFor("service")] = DEFAULT_TIMEOUT_S
    """A service's replica may stay silent for this long during a request."""
    max_body: Annotated[Size, OnlyFor("service")] = DEFAULT_MAX_BODY_BYTES
    """A request to a service may have a body of up to this size."""

    @model_validator(mode="before")
    @classmethod
    def _kind_implies_type(cls, data: Any) -> Any:
        kind = str(data.get("kind")).strip().lower() if isinstance(data, dict) else None
        if kind in _USUAL_TYPES and data.get("type") is None:
            return data | {"type": _USUAL_TYPES[kind]}
        return data

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        """Check that the workload's kind takes each key that is given, and has those it needs."""
        for key in sorted(self.model_fields_set & _KINDS_OF_KEYS.keys(), reverse=True):
            kinds = _KINDS_OF_KEYS[key]
            if self.kind not in kinds and getattr(self, key) not in (_default(key), {}):
                problem = f"this key is for a {' or a '.join(kinds)}, and this is a {self.kind}."
                raise KeyProblem((key,), f"{problem} Remove it, or change `kind`.")
        if self.kind == "worker" and self.queue is None:
            raise KeyProblem(("queue",), "a worker needs the queue that it follows. Add it.")
        if self.kind == "service" and "PORT" in self.env:
            raise KeyProblem(("env", "PORT"), "burstlane sets this variable. Listen on $PORT.")
        if self.warm and (least := self._standing_replicas) > self.most_replicas:
            raise KeyProblem(("warm",), f"`replicas.max` counts these too. Raise it to {least}.")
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
        """Return the patterns of the files that are kept as outputs, or None to keep all."""
        if self.kind != "job":
            return ()
        if self.outputs_url is None:
            return self.outputs
        return tuple(entry for entry in self.outputs or () if "://" not in entry) or None

    @property
    def outputs_url(self) -> str | None:
        """Return the URL of the bucket to which the outputs are also sent, if there is one."""
        return next(
            (entry.strip().rstrip("/") for entry in self.outputs or () if "://" in entry), None
        )

    @property
    def least_replicas(self) -> int:
        given = self.replicas.min if self.replicas else None
        return int(self.kind == "service") if given is None else given

    @property
    def most_replicas(self) -> int:
        given = self.replicas.max if self.replicas else None
        return given or max(self._standing_replicas, 1)

    @property
    def _standing_replicas(self) -> int:
        """Return how many replicas there are under no load, with the team's own and warm ones."""
        return (
            max(self.least_replicas, len(self.baseline.urls if self.baseline else ())) + self.warm
        )

    @model_validator(mode="before")
    @classmethod
    def _point_a_list_to_trials(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("sweep"), list):
            raise KeyProblem(("sweep",), "this is a grid. Put a list of trials under `trials`.")
        return data

    @model_validator(mode="before")
    @classmethod
    def _resuming_implies_checkpoints(cls, data: Any) -> Any:
        resumes = isinstance(data, dict) and (data.get("checkpoint_dir") or data.get("resume_from"))
        if resumes and not data.get("checkpoint"):
            return data | {"checkpoint": "auto"}
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Check the rules that hold for every kind of workload."""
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
            if "://" in path:
                self._check_outputs_url(index, path)
            elif not _is_inside_its_folder(path) or path.startswith(("$", "~", "!")):
                problem = "name a path inside the workload's folder, such as `model.pt` or `*.csv`."
                raise KeyProblem(("outputs", index), problem)
        self._check_variables()
        if self.despite_failures and not self.after:
            raise KeyProblem(("despite_failures",), "this needs `after`. Name the earlier stages.")
        for key in ("gpus", "datasets", "after", "secrets", "paths"):
            if len(getattr(self, key) or ()) > 100:
                raise KeyProblem((key,), "list at most 100.")
        if self.gpu_memory and not any(gpus.number for gpus in self.gpus):
            raise KeyProblem(("gpu_memory",), "this needs `gpus` too, such as `gpus: 1`.")
        return self

    def _check_outputs_url(self, index: int, url: str) -> None:
        try:
            if parse_remote_url(url).is_on_hub:
                raise InputError("outputs can be sent to a bucket, but not to a hub.")
            if url.strip().rstrip("/") != self.outputs_url:
                raise InputError("outputs go to one bucket. Remove one of the URLs.")
        except InputError as error:
            raise KeyProblem(("outputs", index), str(error)) from None

    def _check_variables(self) -> None:
        """Check that no variable is burstlane's own, or is given two meanings."""
        groups: list[tuple[KeyPath, Iterable[str]]] = [
            (("env",), self.env),
            (("sweep",), self.sweep),
        ]
        groups += [(("trials", index), values) for index, values in enumerate(self.trials)]
        for path, names in groups:
            for name in names:
                if name.startswith("BURSTLANE_") or name == "CUDA_VISIBLE_DEVICES":
                    raise KeyProblem((*path, name), "burstlane sets this variable. Remove it.")
                if path[0] == "trials" and name in self.sweep:
                    raise KeyProblem((*path, name), "`sweep` sets this too. Keep one of the two.")
        taken = {"DIR", *map(variable_suffix, self.after)} if self.inputs else set()
        for name in self.inputs:
            if (suffix := variable_suffix(name)) in taken:
                problem = f"$BURSTLANE_INPUT_{suffix} has another meaning here. Rename this input."
                raise KeyProblem(("inputs", name), problem)
            taken.add(suffix)

    @property
    def has_trials(self) -> bool:
        return bool(self.sweep or self.trials)

    @property
    def task_count(self) -> int:
        combinations = math.prod(map(len, self.sweep.values())) if self.sweep else 1
        return self.shards * combinations * (len(self.trials) or 1)

    def trial(self, index: int) -> dict[str, str]:
        """Return the trial's values for the task at `index`. The last variable changes fastest."""
        rest, values = index // self.shards, {}
        for name in reversed(self.sweep):
            rest, position = divmod(rest, len(self.sweep[name]))
            values[name] = self.sweep[name][position]
        return (self.trials[rest] if self.trials else {}) | dict(reversed(values.items()))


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
    """Return a name as it appears in a variable: `claims-features` becomes `CLAIMS_FEATURES`."""
    return re.sub(r"[^A-Z0-9]", "_", name.upper())


def plain_name(text: str) -> str:
    """Return the valid workload name that is closest to `text`."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:63] or "job"
