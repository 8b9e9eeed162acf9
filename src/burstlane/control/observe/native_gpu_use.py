"""This module finds how busy native jobs keep their GPUs, from DCGM's figures in Prometheus.

Such jobs have no supervisor to measure them. DCGM's exporter labels each GPU with the Slurm job or
the pod that holds it, and the survey says whose that is.
"""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import fmean

from burstlane.control.observe.native_submissions import team_of
from burstlane.model.config.config import Config
from burstlane.model.config.dcgm import DcgmSource
from burstlane.model.config.pools import ClusterPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import Event, NativeGpusMeasured, TeamGpuUse
from burstlane.model.survey import NativeJob
from burstlane.queues.prometheus import instant_query

EVERY_S = 60
# Prometheus renames the exporter's labels where they clash with those of the exporter's own pod.
_HOLDER_LABELS = "hpc_job, namespace, pod, exported_namespace, exported_pod"
_MAX_REPLY_BYTES = 20_000_000

Series = tuple[Mapping[str, str], float]

log = logging.getLogger(__name__)


def query_for(source: DcgmSource) -> str:
    """Return the PromQL for the mean use, from 0 to 1, of each job's or pod's GPUs.

    A MIG slice has only the second figure, and DCGM marks a missing value with a huge number.
    """
    only = "".join(f"{name}={json.dumps(value)}," for name, value in source.labels.items())
    whole = f'(DCGM_FI_DEV_GPU_UTIL{{{only}GPU_I_ID=""}} <= 100) / 100'
    active = f"(DCGM_FI_PROF_GR_ENGINE_ACTIVE{{{only}}} <= 1)"
    return f"avg by ({_HOLDER_LABELS}) ({whole} or on (UUID, GPU_I_ID, hpc_job) {active})"


def use_by_team(
    series: Iterable[Series], jobs: Sequence[tuple[str, NativeJob]]
) -> tuple[TeamGpuUse, ...]:
    """Return how busy each team's GPUs are, given the running jobs with their teams."""
    by_holder = {_holder_of(job): (team, job) for team, job in jobs}
    shares: defaultdict[str, list[float]] = defaultdict(list)
    for labels, share in series:
        holder = labels.get("hpc_job") or "/".join(
            labels.get(f"exported_{name}") or labels.get(name, "") for name in ("namespace", "pod")
        )
        # A pod is named after what made it, with one or more parts added.
        while holder and holder not in by_holder:
            holder = holder.rpartition("-")[0]
        if holder and 0 <= share <= 1:
            shares[holder].append(share)
    held, busy = defaultdict[str, int](int), defaultdict[str, float](float)
    for holder, own in shares.items():
        team, job = by_holder[holder]
        held[team] += job.nodes * job.gpus.number
        busy[team] += job.nodes * job.gpus.number * fmean(own)
    return tuple(TeamGpuUse(team, gpus, busy[team] / gpus) for team, gpus in held.items() if gpus)


def _holder_of(job: NativeJob) -> str:
    """Return a Slurm job's number, or the namespace and name of what runs on Kubernetes."""
    namespace, slash, _ = job.id.partition("/")
    return f"{namespace}/{job.name}" if slash else job.id


class NativeGpuMeter:
    """Asks Prometheus about one pool every minute, on a thread that holds up no survey."""

    def __init__(self, pool: str, read_secret: Callable[[str], str]) -> None:
        self._pool, self._read_secret = pool, read_secret
        self._executor = ThreadPoolExecutor(1, f"DCGM for {pool}")
        self._answer: Future[list[Event]] | None = None
        self._asked_at = -math.inf
        self._problem: str | None = None

    def take(self, config: Config, surveyed: Sequence[NativeJob], now: float) -> list[Event]:
        """Start a reading of the jobs that run if one is due, and return any that has come."""
        if (source := config.pool_as(self._pool, ClusterPool).dcgm) is None:
            return []
        if self._answer:
            if not self._answer.done():
                return []
            answer, self._answer = self._answer, None
            return answer.result()
        if not 0 <= now - self._asked_at < EVERY_S:
            # A reading stands for the time since the last one, but not for an outage.
            seconds = now - self._asked_at
            self._asked_at = now
            jobs = [
                (team_of(job, config), job)
                for job in surveyed
                if job.state == "running" and job.gpus.number
            ]
            if jobs and 0 < seconds <= 2 * EVERY_S:
                self._answer = self._executor.submit(self._read, source, jobs, now, seconds)
        return []

    def _read(
        self, source: DcgmSource, jobs: Sequence[tuple[str, NativeJob]], now: float, seconds: float
    ) -> list[Event]:
        try:
            secret = source.secret and self._read_secret(source.secret)
            series = instant_query(source.url, secret, query_for(source), "dcgm", _MAX_REPLY_BYTES)
        except BurstlaneError as error:
            self._complain(str(error))
            return []
        if not (teams := use_by_team(series, jobs)):
            self._complain(
                "No DCGM figure names any of them. Check `labels`, and that the exporter adds "
                "`hpc_job`, or `namespace` and `pod`."
            )
            return []
        self._problem = None
        return [NativeGpusMeasured(now, self._pool, seconds, teams)]

    def _complain(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("The native jobs of pool %s are not measured: %s", self._pool, problem)
