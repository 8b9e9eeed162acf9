"""Native jobs' use of their GPUs is read from a real Prometheus that scrapes DCGM's figures."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from burstlane.control.observe.native_gpu_use import EVERY_S, NativeGpuMeter
from burstlane.model.config.config import Config
from burstlane.model.gpus import parse_gpus
from burstlane.model.survey import NativeJob
from burstlane.queues.prometheus import instant_query
from burstlane.queues.queue import QueueError
from tests.support.live import until
from tests.support.programs import prometheus

pytestmark = pytest.mark.queue

# In order: a Slurm job on two GPUs, one of burstlane's own, a GPU that DCGM can't read, a MIG
# slice, a Job's pod, a pod whose name merely begins alike, and a GPU that nobody holds.
PAGE = """
DCGM_FI_DEV_GPU_UTIL{UUID="a",hpc_job="7"} 100
DCGM_FI_PROF_GR_ENGINE_ACTIVE{UUID="a",hpc_job="7"} 0.1
DCGM_FI_DEV_GPU_UTIL{UUID="b",hpc_job="7"} 50
DCGM_FI_DEV_GPU_UTIL{UUID="c",hpc_job="8"} 0
DCGM_FI_DEV_GPU_UTIL{UUID="d",hpc_job="9"} 9223372036854775794
DCGM_FI_DEV_GPU_UTIL{UUID="e",GPU_I_ID="1",hpc_job="10_3"} 0
DCGM_FI_PROF_GR_ENGINE_ACTIVE{UUID="e",GPU_I_ID="1",hpc_job="10_3"} 0.3
DCGM_FI_DEV_GPU_UTIL{UUID="f",namespace="asr",pod="fit-0-x7k2p"} 20
DCGM_FI_DEV_GPU_UTIL{UUID="g",namespace="asr",pod="fitter-q"} 100
DCGM_FI_DEV_GPU_UTIL{UUID="h"} 0
"""
JOBS = [
    NativeJob(job, name, "running", 0, team=team, gpus=parse_gpus(gpus))
    for job, name, team, gpus in (
        ("7", "train", "vision", 2),
        ("9", "unread", "vision", 4),
        ("10_3", "array", "vision", 1),
        ("asr/fit/uid", "fit", "speech", 1),
    )
]


class Exporter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(PAGE.encode())


def test_each_team_is_given_the_use_of_its_own_jobs(tmp_path, caplog):
    with HTTPServer(("127.0.0.1", 0), Exporter) as exporter:
        threading.Thread(target=exporter.serve_forever, daemon=True).start()
        # In a cluster, Prometheus labels every series with the exporter's own pod.
        labels = {"cluster": "ours", "namespace": "gpu-operator", "pod": "dcgm-exporter-1"}
        targets = [{"targets": [f"127.0.0.1:{exporter.server_port}"], "labels": labels}]
        scrape = {"job_name": "dcgm", "scrape_interval": "200ms", "static_configs": targets}
        (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        with prometheus(tmp_path / "config.yml") as url:

            def has_scraped():
                with suppress(QueueError):
                    return instant_query(url, None, "DCGM_FI_DEV_GPU_UTIL", "query")

            def read(cluster, is_done):
                pool = {"engine": "slurm", "dcgm": {"url": url, "labels": {"cluster": cluster}}}
                server, teams = {"store": "/shared"}, {"vision": {}, "speech": {}}
                config = Config(pools={"home": pool}, server=server, teams=teams)
                meter = NativeGpuMeter("home", str)
                assert meter.take(config, JOBS, 0) == []
                return until(lambda: meter.take(config, JOBS, EVERY_S) or is_done())

            until(has_scraped)
            (event,) = read("ours", bool)
            assert read("theirs", lambda: "No DCGM figure names any" in caplog.text) is True
        exporter.shutdown()
    assert event.seconds == EVERY_S
    assert sorted(event.teams) == [
        ("speech", 1, pytest.approx(0.2)),
        ("vision", 3, pytest.approx((1 + 0.5 + 0.3) / 3)),
    ]
