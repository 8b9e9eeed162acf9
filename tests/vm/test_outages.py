"""What a job on a direct node lives through. The tests share one machine, which the last ends."""

import pytest

from tests.support.vm.gate import gate_in
from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import running_lab
from tests.support.vm.network import HOME_ADDRESS

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]

# Work that is long, or that can't checkpoint, would be given a longer lease than the pool's.
BRIEF = {"gpus": 1, "duration": "1m", "checkpoint_dir": "ckpt"}


@pytest.fixture(scope="module")
def laptop():
    with running_lab() as lab, laptop_beside(lab, "aws") as laptop:
        # A machine has to boot within its first lease, which `boot_time` stretches.
        laptop.connect_aws(lease="3m", boot_time="6m", idle_timeout="1h")
        laptop.up()
        yield laptop


@pytest.fixture
def gate(laptop):
    with gate_in(laptop.lab) as gate:
        yield gate


def test_a_node_that_lacks_a_gpu_is_replaced_and_leaves_its_log_and_the_job_is_not_blamed(laptop):
    laptop.cloud.gpus_to_lose = 1
    laptop.submit("first", "nvidia-smi --list-gpus", retries=0, **BRIEF)
    (*_, attempt) = laptop.wait("first")["attempts"]
    bad, good = laptop.lab.machines
    assert (attempt["node"], laptop.cloud.account.nodes()) == (good, [good])
    assert "GPU 0" in laptop.log("first")
    boot_log = (laptop.home / "boot-logs" / f"{bad}.log").read_text()
    assert "No devices were found" in boot_log


def test_work_goes_on_while_the_link_is_cut_and_it_mends_from_another_address(laptop, gate):
    run = f"echo before; {gate.wait()}; echo meanwhile; {gate.tell('worked')}; sleep 5; echo after"
    laptop.submit("cut", run, **BRIEF)
    laptop.wait_for_log("cut", "before")
    server_log, new_address = laptop.home / "server.log", "203.0.113.20"
    drops = server_log.read_text().count("is down")
    with laptop.lab.network.home_cut_off():
        laptop.wait_until(lambda: server_log.read_text().count("is down") > drops)
        gate.is_open = True
        laptop.wait_until(lambda: "worked" in gate.heard_at)
        laptop.lab.network.move_home(new_address)
    (attempt,) = laptop.wait("cut")["attempts"]
    assert laptop.log("cut").split() == ["before", "meanwhile", "after"]
    assert laptop.cloud.account.reaches_ssh(attempt["node"], new_address)
    assert not laptop.cloud.account.reaches_ssh(attempt["node"], HOME_ADDRESS)


def test_a_job_finishes_while_home_sleeps_past_its_lease(laptop, gate):
    run = f"echo started; {gate.wait()}; echo 42 > $BURSTLANE_OUTPUT_DIR/answer; echo finished"
    laptop.submit("overnight", run, **BRIEF)
    laptop.wait_for_log("overnight", "started")
    nodes = set(laptop.cloud.account.nodes())
    with laptop.asleep():
        gate.is_open = True
        laptop.wait_until(lambda: not laptop.cloud.account.nodes())
    assert nodes <= laptop.cloud.powered_off

    (attempt,) = laptop.wait("overnight")["attempts"]
    assert attempt["node"] in nodes
    assert laptop.log("overnight").split() == ["started", "finished"]
    assert laptop.output("overnight", "answer") == "42\n"
    laptop.wait_until(lambda: not laptop.client.nodes())
    assert laptop.cloud.account.billing() == []
