"""These tests read metrics pages that are written after each model server's documentation."""

import pytest

from burstlane.model.wire.readings import EngineReader, dcgm_utilisation, smi_utilisation

UNKNOWN = {"waiting": None, "running": None, "p95_s": None, "gpu_util": None}


def histogram(name, labels, counts):
    bounds = zip(("1.0", "5.0", "+Inf"), counts, strict=True)
    return "".join(f'{name}_bucket{{{labels}le="{le}"}} {count}\n' for le, count in bounds)


def vllm(*counts):
    labels = [f'engine="{index}",model_name="a}} \\"le=\\"9\\" b",' for index in range(2)]
    return "# HELP vllm:num_requests_waiting Number waiting 99\n" + "".join(
        f"vllm:num_requests_waiting{{{label}}} 2.0\nvllm:num_requests_running{{{label}}} 1.6e1\n"
        f'vllm:num_requests_waiting_by_reason{{{label}reason="capacity"}} 2.0\n'
        + histogram("vllm:time_to_first_token_seconds", label, counts)
        for label in labels
    )


def test_vllm_is_summed_over_engines_and_its_p95_is_since_the_last_reading():
    reader = EngineReader()
    assert reader.read(vllm(1000, 1000, 1000)) == UNKNOWN | {"waiting": 4, "running": 32}
    assert reader.read(vllm(1090, 1100, 1100))["p95_s"] == pytest.approx(3)
    assert reader.read(vllm(1090, 1100, 1100))["p95_s"] is None  # Nothing has finished.
    assert reader.read(vllm(1090, 1100, 1200))["p95_s"] == 5  # Over the last bound.
    assert reader.read(vllm(1, 1, 1))["p95_s"] is None  # It has restarted.


def test_tgi():
    reader, gauges = EngineReader(), "tgi_queue_size 7\ntgi_batch_current_size 3\n"
    reader.read(gauges + histogram("tgi_request_queue_duration", "", (0, 0, 0)))
    reading = reader.read(gauges + histogram("tgi_request_queue_duration", "", (20, 20, 20)))
    assert reading == UNKNOWN | {"waiting": 7, "running": 3, "p95_s": pytest.approx(0.95)}


@pytest.mark.parametrize(
    "form", ["{}\n{}\n", "\ufeff{}\r\n{}", "  {} 1700000000000\n\n{}\t\n# EOF"]
)
def test_llama_cpp(form):
    page = form.format("llamacpp:requests_processing 4", "llamacpp:requests_deferred 0")
    assert EngineReader().read(page) == UNKNOWN | {"waiting": 0, "running": 4}


def test_triton():
    def page(count, microseconds):
        model = '{model="m",version="1"}'
        return (
            f"nv_inference_pending_request_count{model} 5\n"
            f"nv_inference_request_success{model} {count}\n"
            f"nv_inference_request_duration_us{model} {microseconds}\n"
            'nv_gpu_utilization{gpu_uuid="GPU-1"} 0.75\n'
        )

    reader = EngineReader()
    reader.read(page(10, 1_000_000))
    assert reader.read(page(14, 9_000_000)) == UNKNOWN | {
        "waiting": 5,
        "p95_s": 2,
        "gpu_util": 0.75,
    }


@pytest.mark.parametrize(
    "page",
    [
        "",
        "<html>Not found</html>",
        '{"error": {"code": 501}}',
        "tgi_queue_size NaN\ntgi_batch_current_size +Inf",
        "tgi_queue_size -1\ntgi_batch_current_size",
        'vllm:num_requests_waiting{engine="0',
        "tgi_queue_size{" + "a" * 50_000 + "} 1",
    ],
    ids=range(7),
)
def test_what_is_not_a_reading_is_unknown_rather_than_zero(page):
    assert EngineReader().read(page) == UNKNOWN
    assert dcgm_utilisation(page) is None
    assert smi_utilisation(page) is None


def test_dcgm_with_and_without_mig():
    page = """
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-a"} 80
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="0",UUID="GPU-a"} 0.1
DCGM_FI_DEV_GPU_UTIL{gpu="1",UUID="GPU-b"} 0
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="1",UUID="GPU-b",GPU_I_ID="7"} 0.4
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="1",UUID="GPU-b",GPU_I_ID="8"} 0.6
DCGM_FI_DEV_GPU_UTIL{gpu="2",UUID="GPU-c"} 9223372036854775794
"""
    assert dcgm_utilisation(page, [0]) == 0.8
    assert dcgm_utilisation(page, ["GPU-b"]) == 0.5
    assert dcgm_utilisation(page, [2]) is None
    assert dcgm_utilisation(page) == pytest.approx(0.6)


def test_nvidia_smi():
    text = "0, GPU-a, 90\r\n1, GPU-b, [N/A]\n2, GPU-c, 30 %\n3, GPU-d, [Insufficient Permissions]\n"
    assert smi_utilisation(text) == 0.6
    assert smi_utilisation(text, ["2"]) == smi_utilisation(text, ["GPU-c"]) == 0.3
    assert smi_utilisation(text, [1, 3]) is None
