"""Passing over workloads that fare alike changes how long a decision takes, and nothing else."""

import random

import pytest

from burstlane.policy.scheduler import queue_pass
from tests.support.policy import HOUR, Rehearsal, burst, home, offer


def history(seed, lane):
    draw = random.Random(seed)
    pools = {
        "home": home(gpus="A100:2"),
        "london": burst(offer(gpus="A100:2", spot=None), max_gpus=2, boot_time=60),
    }
    run = Rehearsal(pools=pools, lanes=[{"name": "all", "pools": list(pools)} | lane])
    for number in range(30):
        takes = draw.uniform(0.5, 3) * HOUR
        spec = {"deadline": draw.uniform(4, 40) * HOUR, "duration": takes, "takes": takes}
        spec["latency"] = draw.choice(["tolerant", "tolerant", "critical"])
        run.submit(f"job-{number}", gpus=draw.choice([1, 2]), **spec)
        run.advance(draw.uniform(0, 600))
    run.advance(100 * HOUR)
    starts = {name: (each.pool, round(each.started_at)) for name, each in run.attempts.items()}
    return starts, {name: workload.warnings for name, workload in run.workloads.items()}


@pytest.mark.parametrize("lane", [{}, {"max_wait": "6h"}])
@pytest.mark.parametrize("seed", range(2))
def test_jobs_start_and_are_warned_just_as_if_each_were_visited(monkeypatch, seed, lane):
    visits, try_to_place = [], queue_pass._try_to_place
    monkeypatch.setattr(
        queue_pass, "_try_to_place", lambda *given: visits.append(1) or try_to_place(*given)
    )
    monkeypatch.setattr(queue_pass, "_FEW_SUB_QUEUES", 0)
    quickly, few = history(seed, lane), len(visits)
    monkeypatch.setattr(queue_pass, "_FEW_SUB_QUEUES", 10**6)
    assert history(seed, lane) == quickly
    assert few < len(visits) - few
