"""The boot scripts for Google Cloud and Azure, each on a real machine.

These pools have no bucket, so the job's code and outputs pass through the link.
"""

import subprocess
import sys
from importlib.metadata import version

import pytest

from burstlane.engines.kubernetes.runtime import PACKAGES
from tests.support.policy import home
from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import running_lab
from tests.support.vm.network import METADATA_URL

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def lab():
    with running_lab() as lab:
        yield lab


def check_that_a_job_runs(laptop, gpu_name):
    account = laptop.cloud.account
    pool = account.pool_keys() | {"endpoint": account.url, "metadata_url": METADATA_URL}
    laptop.up(
        pools={"home": home(gpus=0), "london": pool | {"max_gpus": 1, "idle_timeout": "1s"}},
        prices={"api": False, "file": str(account.folder / "prices.csv")},
    )
    run = f"""
        sh list.sh > $BURSTLANE_OUTPUT_DIR/gpus
        curl --silent {METADATA_URL} || echo "no metadata"
        sudo --non-interactive true 2>/dev/null || echo "no sudo"
    """
    laptop.submit("first", run, {"list.sh": "nvidia-smi --list-gpus"}, gpus=1)
    (attempt,) = laptop.wait("first")["attempts"]
    assert laptop.log("first") == "no metadata\nno sudo\n"
    assert gpu_name in laptop.output("first", "gpus")
    assert attempt["node"] in laptop.cloud.metadata_readers
    laptop.wait_until(lambda: account.billing() == [])


def test_a_job_runs_on_google_cloud(lab):
    with laptop_beside(lab, "gcp") as laptop:
        check_that_a_job_runs(laptop, "NVIDIA L4")


def test_a_job_runs_on_azure_from_a_home_whose_python_the_node_cannot_run(lab):
    wheels = lab.folder / "wheels"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", wheels]
    download += ["--only-binary=:all:", "--python-version=3.11"]
    pinned = [f"{name}=={version(name)}" for name in (*PACKAGES, "uv")]
    subprocess.run([*download, *pinned], check=True)
    with laptop_beside(lab, "azure") as laptop:
        as_on_alpine = "import platform\nplatform.libc_ver = lambda: ('musl', '')\n"
        (laptop.folder / "sitecustomize.py").write_text(as_on_alpine)
        laptop.env["PYTHONPATH"] = str(laptop.folder)
        laptop.env |= {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(wheels)}
        check_that_a_job_runs(laptop, "Tesla T4")
        assert list(laptop.home.rglob("kit.tgz"))
