"""Submit to running on a managed cluster's node: `burstlane submit` beside `kubectl create`.

    scripts/install-kubernetes.sh && .venv/bin/python -m benchmarks.managed_latency

Needs root. Each figure runs from just before the command is started until the user's own command
has touched a file. The nodes are rented beforehand.
"""

import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.kubernetes_latency import by_burstlane, by_kubectl
from benchmarks.latency import Times, main, take_turns
from tests.support.kubernetes import KubernetesCluster
from tests.support.managed import ManagedCluster, running_cloud_lab
from tests.support.policy import home


def measure(rounds: int) -> Times:
    with running_cloud_lab() as lab, lab.network(), ExitStack() as stack:

        def folder() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        cloud = stack.enter_context(closing(ManagedCluster(lab, folder())))

        def installation(**settings: object) -> KubernetesCluster:
            cluster = KubernetesCluster(lab, folder())
            stack.callback(cluster.live.close)
            pool = cloud.pool(idle_timeout="1h", mounts=str(cluster.shared))
            pool["kubernetes"] = cloud.settings | settings
            cluster.live.up(pools={"home": home(gpus=0), "eks": pool}, **cloud.config)
            by_burstlane(cluster, "rent")
            cluster.live.wait("rent")
            return cluster

        copying = installation()
        in_place = installation(supervisor_image=None, supervisor_path=str(lab.supervisor))
        ways = {
            "kubectl create": partial(by_kubectl, copying),
            "burstlane, supervisor_image": partial(by_burstlane, copying),
            "burstlane, supervisor_path": partial(by_burstlane, in_place),
        }

        def is_idle() -> bool:
            pods = lab.get("pods", "!burstlane/link")
            return all(pod["status"]["phase"] == "Succeeded" for pod in pods)

        return take_turns(ways, rounds, is_idle)


if __name__ == "__main__":
    main(__doc__, measure, rounds=10)
