import gc
import os

import pytest

from tests.support.kubernetes import kubernetes_cluster, kubernetes_lab  # noqa: F401
from tests.support.live import Live
from tests.support.postgres import location, postgres, postgres_url  # noqa: F401
from tests.support.queues import producer, redis_url, sqs_url  # noqa: F401
from tests.support.slurm import slurm_cluster, slurm_lab  # noqa: F401

# No SDK may go looking for a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests run side by side, and numerical libraries' threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Pydantic has no plug-in here, but each process would search hundreds of packages for one.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """Keep every test away from the developer's own installation."""
    for name in [name for name in os.environ if name.startswith("BURSTLANE_")]:
        if name not in ("BURSTLANE_TEST_ALL", "BURSTLANE_SHARED"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BURSTLANE_HOME", str(home))
    return home


@pytest.fixture
def live(tmp_path):
    """Call `live.up(...)` to start its server. Whatever it started is ended afterwards."""
    installation = Live(tmp_path)
    yield installation
    installation.close()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector the modules and tests, which stay until the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a cluster, or a module's fixtures, run in one process."""
    for item in items:
        clusters = [name for name in ("kubernetes", "slurm") if item.get_closest_marker(name)]
        group = clusters[0] if clusters else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
