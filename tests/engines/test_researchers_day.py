"""A researcher's day goes the same way on each engine. `tests/vm` has it on a direct node."""

import sys

import pytest

from tests.support.kubernetes import HOST, HOST_PYTHON
from tests.support.live import until
from tests.support.policy import home
from tests.support.researchers_day import services_beside, spend_a_day
from tests.support.s3 import running_s3, s3_port  # noqa: F401


@pytest.mark.cloud
def test_on_the_local_engine(live, s3_port, tmp_path):  # noqa: F811
    with services_beside(tmp_path, s3_port) as services:
        spend_a_day(live.up(pools={"home": home()}, **services.config), services, gpus=1)


@pytest.mark.slurm
def test_on_slurm(slurm_cluster, s3_port, tmp_path):  # noqa: F811
    with services_beside(tmp_path, s3_port) as services:
        live = slurm_cluster.live.up(**slurm_cluster.config | services.config)
        spend_a_day(live, services, gpus=1)


@pytest.mark.kubernetes
def test_on_kubernetes(kubernetes_cluster, tmp_path):
    # The cluster has a network of its own, and so its own loopback.
    with running_s3() as port, services_beside(tmp_path, port, HOST, relay=True) as services:
        live = kubernetes_cluster.live.up(**kubernetes_cluster.config | services.config)
        until(lambda: live.client.nodes(owned_too=True))
        # The lab's image has no Python of which uv can make an environment.
        python = {"paths": HOST_PYTHON, "env": {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"}}
        spend_a_day(live, services, gpus=1, **python)
