"""These tests follow readings, usage and reports from replicas and gateways to the loop."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import SimpleQueue

import psutil
import pytest

from burstlane.cli.main import main
from burstlane.control.reports import SupervisorReport
from burstlane.model.events import GatewayHeard, MemberMeasured, RequestsServed, ServedLine
from burstlane.policy.transitions.apply import apply
from burstlane.supervisor.attempt import usage
from tests.support.parts import REPOSITORY
from tests.support.policy import Rehearsal


class Listener:
    def __init__(self):
        self.heard = SimpleQueue()

    def mention(self, kind, **values):
        self.heard.put(SupervisorReport(number=1, at=0, kind=kind, **values).event("a.0.1", 0, 0))

    report = mention


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_SAMPLE_S", 0.01)

    def first_reading(metrics=None, **env):
        listener, spec = Listener(), {"every_s": 0, "gpus": 1, "millicpus": 1000, "memory": 10**12}
        env[usage.TASKS_FILE] = str(tmp_path / "tasks")
        measurer = usage.UsageMonitor(spec, listener, env, lambda: metrics)
        measurer.start(lambda: [psutil.Process()])
        try:
            return listener.heard.get(timeout=60)
        finally:
            measurer.finish()

    return first_reading


def test_a_replica_reports_its_own_gpu_and_its_servers_queue(read, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 10'; echo '1, GPU-b, 80'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "tasks").write_text('{"tasks": 3, "seconds": 1.5}')
    metrics = "vllm:num_requests_waiting 7\nvllm:num_requests_running 2\n"
    seen = read(metrics, CUDA_VISIBLE_DEVICES="1")
    assert (seen.gpu, seen.waiting, seen.running, seen.tasks) == (0.8, 7, 2, 3)
    assert 0 < seen.memory < 1 and seen.cpu > 0


def test_what_cannot_be_read_is_unknown_and_not_zero(read, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "tasks").write_text('{"tasks": 1e999, "seconds": NaN}')
    seen = read("vllm:num_requests_waiting NaN\n")
    assert (seen.gpu, seen.waiting, seen.tasks) == (None, None, 0)


def test_gpu_use_can_come_from_dcgm(read):
    class Exporter(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'DCGM_FI_DEV_GPU_UTIL{gpu="0"} 5\nDCGM_FI_DEV_GPU_UTIL{gpu="1"} 60\n')

    with HTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/metrics"
        assert read(CUDA_VISIBLE_DEVICES="1", DCGM_EXPORTER_URL=url).gpu == 0.6


def test_busy_gpus_add_a_replica_with_nothing_in_the_queue(serving):
    world = serving()
    world.hand_in("chat", replicas={"max": 2}, scaling={"gpu_util": "60%"})
    world.demand = 1
    for _ in range(9):
        world.inbox.append([MemberMeasured(world.clock.now(), "chat.0.1", seconds=5, gpu=0.95)])
        world.run(5)
    assert any("from 1 to 2. The GPUs are 95% in use" in message for message in world.audit())


def test_a_report_that_reached_a_standby_wakes_a_service(serving):
    world = serving()
    world.hand_in("chat", replicas={"min": 0, "max": 2})
    world.demand, heard = 3, []
    world.controller.replica_monitor.hear = heard.append
    world.run(5)
    assert not world.attempts("chat")
    world.tell(GatewayHeard, json.dumps(heard[-1]))
    world.run(1)
    assert len(world.attempts("chat")) == 1


def test_a_batch_of_usage_is_booked_once():
    state = Rehearsal().state
    for key in ("a", "a", "b"):
        apply(state, RequestsServed(0, key, (ServedLine("chat", "home", 10, 500),)))
    assert [served.requests for served in state.take_journal().served] == [10, 10]


def test_a_fault_in_scaling_does_not_stop_other_work(serving, monkeypatch):
    world = serving()
    world.hand_in("chat")
    monkeypatch.setattr("burstlane.policy.transitions.scaling.settle", None)
    world.submit("train")
    world.clock.elapsed += 1
    with pytest.raises(TypeError):
        world.controller.step()
    world.clock.elapsed += 1
    world.controller.step()
    assert world.workload("train").state == "starting"


@pytest.mark.parametrize("page", ["run/services", "clusters/links"])
def test_the_manuals_files_are_valid(page, tmp_path):
    blocks = (REPOSITORY / f"docs/tasks/{page}.md").read_text().split("```yaml\n")[1:]
    assert blocks
    for block in blocks:
        (tmp_path / "example.yaml").write_text(block.partition("```")[0])
        assert main(["check", str(tmp_path / "example.yaml")]) == 0
