"""`doctor --yes` proves a pool that `connect` has just made, on a real machine."""

import pytest

from tests.support.aws import ACCOUNT
from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import running_lab
from tests.support.vm.network import HOME_ADDRESS

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]


def test_doctor_proves_a_new_pool_and_disconnect_removes_it():
    with running_lab() as lab, laptop_beside(lab, "aws") as laptop:
        laptop.connect_aws()
        doctor = laptop.command("doctor", "--yes", expect=None)
        assert doctor.returncode == 0, doctor.stdout + laptop.account_of_events()
        assert "its output came back" in doctor.stdout and "Tesla T4" in doctor.stdout, (
            doctor.stdout
        )
        print(doctor.stdout)
        assert ACCOUNT not in doctor.stdout and HOME_ADDRESS not in doctor.stdout
        assert laptop.cloud.account.nodes() == []

        laptop.command("disconnect", "aws-eu-west-2", "--yes", "--delete-data")
        assert laptop.cloud.account.created() == {}
