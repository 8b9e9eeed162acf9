"""What work really uses is kept over time, and set beside what it was allocated."""

import pytest

from burstlane.books.costs import cost_report
from burstlane.books.use import current_use, use_over_time
from burstlane.db import queries
from burstlane.db.books.use_series import MAX_POINTS, Period, combine, extend
from burstlane.model import events
from burstlane.model.wire.readings import dcgm_memory, smi_memory
from burstlane.server.metrics import measure_use
from tests.support.books import BookedSimulation
from tests.support.policy import HOUR, home

GB = 10**9


@pytest.fixture
def world(tmp_path):
    pools = {"home": home(gpus="A100:2", nodes=2)}
    return BookedSimulation(tmp_path, pools=pools, teams={"vision": {}, "speech": {}})


def report(world, attempt, seconds, gpu, rank=0, **amounts):
    reading = events.MemberMeasured(world.clock.now(), attempt, rank, seconds, gpu, **amounts)
    world.inbox.append([reading])
    world.run()


def history(world, name, **narrowed):
    def read(books):
        job = queries.find_workload(books.connection, name).job
        return use_over_time(books.connection, job, books.now, **narrowed)

    return world.read(read)


def test_costs_set_busy_beside_allocated_and_unmeasured_time_is_neither(world):
    world.submit("train", 4 * HOUR, gpus=2, team="vision")
    world.submit("blind", 4 * HOUR, team="speech")
    world.run()
    for gpu in (1.0, 0.5, None):
        world.run(HOUR, tick=900)
        report(world, "train.0.1", HOUR, gpu)
        report(world, "train.0.1", HOUR, gpu)  # A report may come twice.
    assert world.read(cost_report, None)["gpu_hours_by_team"] == {
        "speech": {"allocated": 3, "measured": 0, "busy": 0},
        "vision": {"allocated": 6, "measured": 4, "busy": 3},
    }
    assert [*world.read(cost_report, None, teams=["speech"])["gpu_hours_by_team"]] == ["speech"]
    assert world.read(cost_report, "2026-02")["gpu_hours_by_team"] == {}


def test_a_job_cannot_report_more_time_than_it_has_had(world):
    world.submit("train", 4 * HOUR, team="vision")
    world.run()
    for _ in range(2):
        world.run(HOUR, tick=900)
        report(world, "train.0.1", 1000 * HOUR, 1.0)
        report(world, "train.0.1", HOUR, 1.0, rank=7)
    assert history(world, "train")["busy_gpu_hours"] == 2


def test_native_jobs_count_for_their_team(world):
    teams = (events.TeamGpuUse("speech", 4, 0.25),)
    world.tell(events.NativeGpusMeasured, "home", HOUR, teams)
    world.run()
    found = world.read(cost_report, None)["gpu_hours_by_team"]
    assert found == {"speech": {"allocated": 4, "measured": 4, "busy": 1}}


def test_a_gang_shows_each_node_and_their_mean_until_its_readings_are_overdue(world):
    world.submit("gang", 4 * HOUR, gpus=2, nodes=2, team="vision")
    world.run()
    world.run(60)
    sizes = {"gpu_memory": 30 * GB, "gpu_memory_total": 80 * GB, "memory_bytes": 2 * GB}
    report(world, "gang.0.1", 60, 0.9, cpus=3, **sizes)
    report(world, "gang.0.1", 60, 0.1, rank=1, cpus=1, **sizes)
    last = history(world, "gang")["history"][-1]
    assert (last["gpu"], last["cpus"], last["gpu_memory"]) == (0.5, 2, 30 * GB)
    assert history(world, "gang", rank=1)["history"][-1]["gpu"] == 0.1

    def now(teams=None):
        return world.read(lambda books: current_use(books.connection, books.now, teams))

    assert [member["latest"]["gpu"] for member in now()] == [0.9, 0.1]
    assert now()[0]["allocated"]["gpu_memory"] == 80 * GB
    assert now(["speech"]) == []
    metrics = world.read(lambda books: [*measure_use(books.connection, books.config, books.now)])
    values = {sample.name: sample.value for metric in metrics for sample in metric.samples}
    assert values["burstlane_attempt_gpus_used"] == pytest.approx(2)
    assert values["burstlane_attempt_gpus_measured"] == 4
    assert values["burstlane_gpu_busy_seconds_total"] == pytest.approx(120)
    world.run(600, tick=300)
    assert [(member["latest"], member["mean_gpu"]) for member in now()] == [
        (None, 0.9),
        (None, 0.1),
    ]


@pytest.mark.parametrize("gap_s", [0, 10**6])
def test_a_series_stays_bounded_and_keeps_its_means_and_peaks(gap_s):
    series, step_s = [], 0
    for number in range(20_000):
        start = number * 30 + (gap_s if number > 500 else 0)
        peak = 900 if number == 777 else 100
        step_s = extend(series, step_s, Period(start, start + 30, number >= 5000, 1, peak, None))
        assert len(series) <= MAX_POINTS
    assert len(series) > MAX_POINTS / 8
    busy_s = sum(period.gpu * period.seconds for period in series)
    assert busy_s == pytest.approx(15_000 * 30, rel=0.001)
    assert [period.gpu_memory_mb for period in series].count(900) == 1
    assert {period.memory_mb for period in series} == {None}


def test_time_between_two_attempts_is_a_gap_and_not_idleness():
    _, points = combine([Period(0, 10, 1, 1, 1, 1), Period(20, 30, 0.5, 1, 1, 1)], 0, 30, 3)
    assert [point.gpu for point in points] == [1, None, 0.5]


def test_gpu_memory_is_read_from_either_tool():
    smi = "0, GPU-a, 90, 1024, 4096\n1, GPU-b, [N/A], [N/A], [N/A]\n2, GPU-c, 0, 0, 4096\n"
    assert smi_memory(smi) == (2**30, 2**33)
    assert smi_memory(smi, [1]) is None
    page = 'DCGM_FI_DEV_FB_USED{gpu="0"} 1024\nDCGM_FI_DEV_FB_FREE{gpu="0"} 3072\n'
    page += 'DCGM_FI_DEV_FB_USED{gpu="1"} 9223372036854775794\nDCGM_FI_DEV_FB_FREE{gpu="1"} 1\n'
    assert dcgm_memory(page) == (2**30, 2**32)
    assert dcgm_memory(page, [1]) is None
