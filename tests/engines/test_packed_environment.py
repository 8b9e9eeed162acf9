"""A job's environment goes with it to a node that can't see home's folders."""

import subprocess

import pytest

from tests.support.environments import make_venv
from tests.support.live import until
from tests.support.policy import burst, offer


@pytest.mark.slurm
def test_a_packed_environment_works_on_a_rented_node_that_cannot_see_home(slurm_cluster):
    cluster = slurm_cluster
    venv = make_venv(cluster.lab.home_only / cluster.shared.name)
    assert subprocess.check_output([venv / "bin" / "greet"], text=True).startswith("hello")
    cluster.occupy()
    london = burst(offer(memory="8GB"), **cluster.burst)
    live = cluster.live.up(**cluster.config | {"pools": {"home": cluster.home, "london": london}})
    until(lambda: sum(node["gpus_in_use"] for node in live.client.nodes(owned_too=True)) == 4)

    live.submit("job", f"[ -e {venv} ] || echo unseen; greet", gpus=1, environment=str(venv))

    assert [attempt["pool"] for attempt in live.wait("job")["attempts"]] == ["london"]
    unseen, greeting = live.log("job").splitlines()
    assert unseen == "unseen"
    assert greeting.startswith(f"hello from {cluster.burst['cache']}/")
