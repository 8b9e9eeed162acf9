"""This module reads the load that model servers and GPUs report.

A figure that is absent, not a number or out of range is None, which means unknown and never zero.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from burstlane.model.wire.gateway import EngineReading

MAX_METRICS_BYTES = 5_000_000
SMI_COMMAND = (
    "nvidia-smi",
    "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total",
    "--format=csv,noheader,nounits",
)


class _Names(NamedTuple):
    """One kind of model server uses these names for its metrics."""

    waiting: str
    running: str | None
    histogram: str | None = None


_SERVERS = (
    # To the first token, as the gateway times a stream: a long reply is not a slow one.
    _Names(
        "vllm:num_requests_waiting",
        "vllm:num_requests_running",
        "vllm:time_to_first_token_seconds_bucket",
    ),
    # Some deployments of SGLang have an underscore for the colon.
    *(
        _Names(
            f"{prefix}num_queue_reqs",
            f"{prefix}num_running_reqs",
            f"{prefix}time_to_first_token_seconds_bucket",
        )
        for prefix in ("sglang:", "sglang_")
    ),
    # TGI has no such figure. Its wait in the queue is the part that more replicas would remove.
    _Names("tgi_queue_size", "tgi_batch_current_size", "tgi_request_queue_duration_bucket"),
    _Names("llamacpp:requests_deferred", "llamacpp:requests_processing"),
    _Names("nv_inference_pending_request_count", None),
)
_TRITON_TIME, _TRITON_COUNT = "nv_inference_request_duration_us", "nv_inference_request_success"
_TRITON_GPU = "nv_gpu_utilization"
_WANTED = frozenset(
    {
        _TRITON_TIME,
        _TRITON_COUNT,
        _TRITON_GPU,
        *(name for names in _SERVERS for name in names if name),
    }
)
_DCGM_UTIL, _DCGM_ACTIVE = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
_DCGM_USED, _DCGM_FREE = "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_FB_FREE"
_MIB = 2**20
# DCGM marks a missing value with a number far above any GPU's memory.
_MAX_MIB = 2**30

_MAX_LINE = 10_000
_MAX_VALUE = 1e30
_NAME = re.compile(r"\s*([\w:]+)")
_LABEL = re.compile(r'\b(\w{1,100})\s*=\s*"((?:[^"\\]|\\.)*)"')


class EngineReader:
    """A reader follows one replica's `/metrics` page.

    It keeps the last reading, because the page gives latency only in totals since the start.
    """

    def __init__(self) -> None:
        self._buckets: dict[float, float] | None = None
        self._triton: tuple[float, float] | None = None

    def read(self, text: str) -> EngineReading:
        """Return the load on this page, with the latency since the page before."""
        values: dict[str, list[float]] = defaultdict(list)
        buckets: dict[float, float] = defaultdict(float)
        for name, labels, value in _samples(text, _WANTED):
            if not name.endswith("_bucket"):
                values[name].append(value)
            elif (bound := _bound(labels.get("le", ""))) is not None:
                buckets[bound] += value

        def total(name: str | None) -> float | None:
            return sum(values[name]) if name in values else None

        names = next(
            (server for server in _SERVERS if server.waiting in values or server.running in values),
            None,
        )
        percentile = self._percentile(dict(buckets))
        mean = self._mean(total(_TRITON_TIME), total(_TRITON_COUNT))
        return EngineReading(
            waiting=total(names.waiting) if names else None,
            running=total(names.running) if names else None,
            # Triton keeps only a mean by default. It errs low, and the gateway times requests too.
            p95_s=mean if percentile is None else percentile,
            gpu_util=_mean_share(values.get(_TRITON_GPU, [])),
        )

    def _percentile(self, buckets: dict[float, float]) -> float | None:
        """Return the 95th percentile of the requests that the histogram has gained."""
        before, self._buckets = self._buckets, buckets or None
        if before is None or before.keys() != buckets.keys():
            return None
        counts = [(bound, buckets[bound] - before[bound]) for bound in sorted(buckets)]
        if counts[-1][1] <= 0 or any(count < 0 for _, count in counts):
            return None  # Nothing has finished, or the server has restarted.
        rank, low, below = 0.95 * counts[-1][1], 0.0, 0.0
        for bound, count in counts:
            if count >= rank:
                share = (rank - below) / (count - below)
                return low if math.isinf(bound) else low + (bound - low) * share
            low, below = bound, count
        return None

    def _mean(self, microseconds: float | None, count: float | None) -> float | None:
        """Return the mean seconds of the requests that Triton's totals have gained."""
        now = None if microseconds is None or count is None else (microseconds, count)
        before, self._triton = self._triton, now
        if not (before and now) or now[1] <= before[1] or now[0] < before[0]:
            return None
        return (now[0] - before[0]) / (now[1] - before[1]) / 1e6


def dcgm_utilisation(text: str, gpus: Collection[str | int] | None = None) -> float | None:
    """Return the mean use, from 0 to 1, of `gpus` (indexes, UUIDs, or all) in DCGM's page."""
    wanted = None if gpus is None else {str(gpu) for gpu in gpus}
    whole: dict[str, float] = {}
    active: dict[tuple[str, str], float] = {}
    for name, labels, value in _samples(text, {_DCGM_UTIL, _DCGM_ACTIVE}):
        gpu = labels.get("gpu", "")
        if wanted is not None and not wanted & {gpu, labels.get("UUID")}:
            continue
        if name == _DCGM_ACTIVE:
            active[gpu, labels.get("GPU_I_ID", "")] = value
        elif not labels.get("GPU_I_ID"):
            whole[gpu] = value / 100
    # Under MIG the plain figure is absent or 0, and each slice has its own.
    sliced = {gpu for gpu, part in active if part}
    shares = [value for gpu, value in whole.items() if gpu not in sliced]
    shares += [value for (gpu, _), value in active.items() if gpu in sliced or gpu not in whole]
    return _mean_share(shares)


def dcgm_memory(text: str, gpus: Collection[str | int] | None = None) -> tuple[int, int] | None:
    """Return the used and the total bytes of memory of `gpus` in DCGM's page."""
    wanted = None if gpus is None else {str(gpu) for gpu in gpus}
    sizes: dict[str, dict[tuple[str, str], float]] = {_DCGM_USED: {}, _DCGM_FREE: {}}
    for name, labels, value in _samples(text, sizes):
        gpu = labels.get("gpu", "")
        if wanted is None or wanted & {gpu, labels.get("UUID")}:
            sizes[name][gpu, labels.get("GPU_I_ID", "")] = value
    used, free = sizes.values()
    return _total_memory([(used[key], used[key] + free[key]) for key in used if key in free])


def smi_utilisation(text: str, gpus: Collection[str | int] | None = None) -> float | None:
    """Return the mean use of `gpus` in the output of `SMI_COMMAND`, skipping cells like `[N/A]`."""
    percents = (figures[0] for figures in _smi_figures(text, gpus))
    return _mean_share([percent / 100 for percent in percents if percent is not None])


def smi_memory(text: str, gpus: Collection[str | int] | None = None) -> tuple[int, int] | None:
    """Return the same as `dcgm_memory`, from the output of `SMI_COMMAND`."""
    sizes = (figures[1:] for figures in _smi_figures(text, gpus) if len(figures) == 3)
    return _total_memory([(used, total) for used, total in sizes if used is not None and total])


def _smi_figures(text: str, gpus: Collection[str | int] | None) -> Iterator[list[float | None]]:
    """Yield the cells that follow the index and the UUID of each of `gpus`."""
    wanted = None if gpus is None else {str(gpu) for gpu in gpus}
    for line in _lines(text):
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) >= 3 and (wanted is None or wanted & set(cells[:2])):
            yield [_number(cell.removesuffix("%")) for cell in cells[2:]]


def _total_memory(mebibytes: list[tuple[float, float]]) -> tuple[int, int] | None:
    valid = [(used, total) for used, total in mebibytes if used <= total < _MAX_MIB]
    used, total = (round(sum(sizes[part] for sizes in valid) * _MIB) for part in (0, 1))
    return (used, total) if valid else None


def _samples(text: str, names: Collection[str]) -> Iterator[tuple[str, dict[str, str], float]]:
    """Yield the name, labels and value of each sample in a Prometheus page with one of `names`."""
    for line in _lines(text):
        start = _NAME.match(line)
        if not start or start[1] not in names:
            continue
        labels, _, rest = line[start.end() :].rpartition("}")
        words = rest.split()
        if words and (value := _number(words[0])) is not None:
            yield start[1], dict(_LABEL.findall(labels)), value


def _lines(text: str) -> Iterator[str]:
    # A line that the limit has cut in two would give a wrong number.
    if len(text) > MAX_METRICS_BYTES:
        text = text[:MAX_METRICS_BYTES].rpartition("\n")[0]
    return (line for line in text.removeprefix("\ufeff").splitlines() if len(line) <= _MAX_LINE)


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < _MAX_VALUE else None


def _bound(text: str) -> float | None:
    return math.inf if text.lower() in ("+inf", "inf") else _number(text)


def _mean_share(shares: list[float]) -> float | None:
    # DCGM marks a missing value with a huge number.
    valid = [share for share in shares if share <= 1]
    return sum(valid) / len(valid) if valid else None
