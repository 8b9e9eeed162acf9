"""Prometheus's replies are read as a history."""

import pytest

from tests.support.histories import remarks

START = 1_750_000_000


def series(values, first=0, name=None, **labels):
    pairs = [[START + 3600 * hour, str(value)] for hour, value in enumerate(values, first)]
    return {"metric": labels | ({"__name__": name} if name else {}), "values": pairs}


def reply(*result):
    return {"status": "success", "data": {"resultType": "matrix", "result": result}}


def test_only_the_allocated_state_is_demand(read):
    summary = read(reply(series([2, 6, 6], state="allocated"), series([6, 2, 2], state="idle")))
    assert (summary["gpu_hours"], summary["peak_gpus"], summary["capacity_gpus"]) == (8, 6, 8)


def test_metrics_are_told_apart_by_name(read):
    names = {
        "slurm_gpus_alloc": 3,
        "slurm_gpus_idle": 5,
        "slurm_gpus_total": 8,
        "slurm_cpus_alloc": 99,
    }
    summary = read(reply(*(series([count] * 3, name=name) for name, count in names.items())))
    assert (summary["peak_gpus"], summary["capacity_gpus"]) == (3, 8)
    assert "slurm_cpus_alloc" in remarks(summary)


def test_a_series_that_ends_stops_counting(read):
    history = read.history(reply(series([1] * 9, team="a"), series([4] * 3, first=2, team="b")))
    assert {team: curve.hours for team, curve in history.series.by_team.items()} == {
        "a": 8,
        "b": 12,
    }


def test_overlapping_exports_join_but_two_clusters_add(read):
    first = reply(series([1, 2, 3]))
    assert read((first, reply(series([2, 3, 4, 0], first=1))))["gpu_hours"] == 10
    assert read((first, reply(series([5, 5, 5]))))["gpu_hours"] == 13


def test_one_gpu_under_several_pods_is_one_gpu(read):
    gpu = {"name": "DCGM_FI_DEV_GPU_UTIL", "UUID": "GPU-1", "pod": "dcgm-exporter-x"}
    held = series([50, 0], exported_pod="p", exported_namespace="vision", **gpu)
    memory = series([9000] * 5, name="DCGM_FI_DEV_FB_USED", UUID="GPU-1")
    summary = read(reply(held, series([0, 0, 0], first=2, **gpu), memory))
    keys = "gpus_seen observed_gpu_hours gpu_hours busy_gpu_hours utilisation_weighted_gpu_hours"
    assert [summary[key] for key in keys.split()] == [1, 4, 2, 1, 0.5]


def test_a_ratio_is_not_a_percentage(read):
    summary = read(reply(series([1, 1, 0], name="DCGM_FI_PROF_GR_ENGINE_ACTIVE", gpu="0")))
    assert summary["utilisation_weighted_gpu_hours"] == 2


def test_an_unnamed_query_of_single_gpus_must_be_explained(read):
    unnamed = reply(series([80, 40, 0], gpu="0"))
    assert "--metric" in read.refusal(unnamed)
    assert read(unnamed, "--metric", "utilisation")["utilisation_weighted_gpu_hours"] == 1.2


def test_a_request_counter_that_restarts(read):
    summary = read(reply(series([0, 3600, 10800, 3600], name="vllm:request_success_total")))
    assert (summary["requests"], summary["peak_requests_per_s"]) == (14400, 2)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (
            {"status": "error", "errorType": "bad_data", "error": "too many points"},
            "too many points",
        ),
        (reply(), "no samples"),
        (reply({"metric": {}, "value": [START, "1"]}), "query_range"),
        (reply(series([60, 61], name="DCGM_FI_DEV_GPU_TEMP", gpu="0")), "DCGM_FI_DEV_GPU_TEMP"),
        (reply(series([1, "x"])), "series 1"),
        ("# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization\n", "query_range"),
    ],
)
def test_refusals(read, document, cause):
    assert cause in read.refusal(document)


def test_replies_inside_a_scripts_own_envelope(read):
    whole = reply(series([2, 2], name="slurm_gpus_alloc"))
    for saved in ({"query": "q", "result": whole["data"]["result"]}, {"gpus": whole}, [whole]):
        assert read(saved)["gpu_hours"] == 2
