"""The boot scripts for Google Cloud and Azure, each on a real machine.

These pools have no bucket, so the job's code and outputs pass through the link.
"""

import pytest

from tests.support.policy import home
from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import running_lab
from tests.support.vm.network import METADATA_URL

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(("cloud", "gpu"), [("gcp", "NVIDIA L4"), ("azure", "Tesla T4")])
def test_a_job_starts_on_a_machine_of_that_cloud(cloud, gpu):
    with running_lab() as lab, laptop_beside(lab, cloud) as laptop:
        account = laptop.cloud.account
        pool = account.pool_keys() | {"endpoint": account.url, "metadata_url": METADATA_URL}
        laptop.up(
            pools={"home": home(gpus=0), "london": pool | {"max_gpus": 1, "idle_timeout": "1s"}},
            prices={"api": False, "file": str(account.folder / "prices.csv")},
        )
        run = f"""
            sh list.sh > $BURSTLANE_OUTPUT_DIR/gpus
            curl --silent {METADATA_URL} || echo "no metadata"
        """
        laptop.submit("first", run, {"list.sh": "nvidia-smi --list-gpus"}, gpus=1)
        (attempt,) = laptop.wait("first")["attempts"]
        assert laptop.log("first") == "no metadata\n"
        laptop.client.outputs("first", laptop.folder / "outputs")
        assert gpu in (laptop.folder / "outputs/gpus").read_text()
        assert attempt["node"] in laptop.cloud.metadata_readers
        laptop.wait_until(lambda: account.billing() == [])
