"""Submit to running on a real Kubernetes: `burstlane submit` beside `kubectl create`.

    scripts/install-kubernetes.sh && .venv/bin/python -m benchmarks.kubernetes_latency

Needs root. Each figure runs from just before the command is started until the user's own command
has touched a file. The ways take turns, each on an idle cluster.
"""

import json
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.latency import Times, main, take_turns
from tests.support.kubernetes import BUSYBOX, KubernetesCluster, running_lab
from tests.support.live import until


def by_kubectl(cluster: KubernetesCluster, name: str) -> tuple[float, Path]:
    marker, shared = cluster.shared / name, str(cluster.shared)
    job = cluster.job(name, f"touch {marker}", 1, "default")
    pod = job["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "shared", "hostPath": {"path": shared}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "shared", "mountPath": shared}]
    began = time.time()
    cluster.lab.kubectl("create", "-f", "-", stdin=json.dumps(job))
    return began, marker


def by_burstlane(cluster: KubernetesCluster, name: str) -> tuple[float, Path]:
    marker, shared = cluster.shared / name, str(cluster.shared)
    file = cluster.live.write(name, run=f"touch {marker}", gpus=1, image=BUSYBOX, paths=shared)
    began = time.time()
    cluster.live.command("submit", file)
    return began, marker


def measure(rounds: int) -> Times:
    with running_lab() as lab, lab.network(), ExitStack() as stack:

        def installation(**settings: object) -> KubernetesCluster:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            cluster = KubernetesCluster(lab, Path(folder))
            stack.callback(cluster.close)
            cluster.settings.update(settings)
            cluster.live.up(**cluster.config)
            until(lambda: len(cluster.live.client.nodes(owned_too=True)) == 2)
            return cluster

        copying = installation()
        in_place = installation(supervisor_image=None, supervisor_path=str(lab.supervisor))
        ways = {
            "kubectl create": partial(by_kubectl, copying),
            "burstlane, supervisor_image": partial(by_burstlane, copying),
            "burstlane, supervisor_path": partial(by_burstlane, in_place),
        }
        return take_turns(
            ways,
            rounds,
            lambda: all(pod["status"]["phase"] == "Succeeded" for pod in lab.get("pods")),
        )


if __name__ == "__main__":
    main(__doc__, measure, rounds=10)
