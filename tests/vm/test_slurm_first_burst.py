"""The manual's ten steps lead from a Slurm site to an sbatch job on a stock virtual machine."""

import json
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support import aws
from tests.support.live import until
from tests.support.machines import PATH, Box, Network, cleanup  # noqa: F401
from tests.support.parts import REPOSITORY, missing
from tests.support.sites import ENDPOINT
from tests.support.slurm import folders_of_this_python, require_slurm
from tests.support.vm.machine import CACHE, Hardware, VirtualMachine
from tests.support.vm.network import gateway_of

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(3600)]

PAGE = REPOSITORY / "docs/tasks/clusters/slurm-first-burst.md"
SITE = REPOSITORY / "tests/support/vm/slurm-home.sh"
LOGIN_NODE, MACHINE = "10.0.0.3", "198.51.100.10"
G5_XLARGE = Hardware(1, "NVIDIA A10G", 23028, cpus=4, memory_mib=16384)
BURSTLANE = "sudo -Hu burstlane /apps/burstlane/bin/burstlane"
SCRIPT = """#!/bin/bash
#SBATCH --job-name=train
set -e
module load greeter
srun greet "$(cat ~/name.txt)"
echo "$(id -un) has GPU $CUDA_VISIBLE_DEVICES and $(uname -r)"
grep -q slurmstepd.scope /proc/self/cgroup && touch /scratch/kept && echo "in Slurm's cgroup"
"""


def code_of_step(number):
    """Return the first block of code in one of the page's steps."""
    step = PAGE.read_text().split(f"\n**{number}. ")[1]
    return re.search(r"```\w+\n(.*?)```", step, re.DOTALL)[1]


class LoginNode:
    """This is the site's one machine, where commands run as root."""

    def __init__(self, closing, network):
        # Not under pytest's own folder, which is closed to the site's users.
        self.folder = Path(closing.enter(tempfile.TemporaryDirectory(prefix="site-", dir="/tmp")))
        self.folder.chmod(0o755)
        words = (SITE, "up", LOGIN_NODE, self.folder, *folders_of_this_python())
        self._box = closing(Box(network, self.folder / "console", *words))
        self.run = self._box.run
        until(lambda: self.run("true") or (self.folder / "up").exists(), 600, every=1)

    def write(self, path, text, mode=">"):
        self.run(f"printf %s {shlex.quote(text)} {mode}{path}")

    def as_ada(self, command):
        return self.run(f"runuser --login ada -c {shlex.quote(command)}")

    def start_unit(self, name, variables):
        """Do what systemd would do with the unit's user, variables and command."""
        unit = dict(re.findall(r"(?m)^(\w+)=(.*)", self.run(f"cat /etc/systemd/system/{name}")))
        given = shlex.join(f"{key}={value}" for key, value in variables.items())
        command = f"env {unit['Environment']} {given} {unit['ExecStart']}"
        command = f"runuser -u {unit.get('User', 'root')} -- {command}"
        self.run(f"setsid {command} </dev/null >/var/log/{name}.log 2>&1 &")

    def failures(self, *words):
        """Return the checks that `doctor` fails, with what it says of each."""
        report = json.loads(self.run(f"{BURSTLANE} doctor --json {' '.join(words)} || true"))
        failed = (found for found in report["findings"] if found["level"] == "failure")
        return {found["check"]: found["detail"] for found in failed}

    def story(self):
        logs = ("/var/log/*.service.log", "/var/spool/site/ctld.log", "/home/ada/*.out")
        commands = (f"tail -n 15 {' '.join(logs)}", "scontrol show job", f"{BURSTLANE} audit")
        return "\n".join(self.run(f"{command} 2>&1 || true") for command in commands)


@pytest.fixture
def home(cleanup):  # noqa: F811
    """Return home's network. The cloud's machines reach only its public address, as in step 4."""
    require_slurm()
    if not (shutil.which("ganesha.nfsd", path=PATH) and any(CACHE.glob("public/debian/slurmd_*"))):
        missing("The VM lab's packages for joined nodes (`make test-vm` stocks them)")
    network = cleanup(Network.new())
    network.ip(
        f"address add {LOGIN_NODE}/24 dev lo",
        "link add cloud up type bridge",
        f"address add {ENDPOINT}/24 dev cloud",
        f"address add {gateway_of(MACHINE)}/32 dev cloud",
    )
    network.run(
        "nft",
        "add table ip site; add chain ip site in { type filter hook input priority 0; };"
        f" add rule ip site in iifname cloud ip daddr != {ENDPOINT} drop",
    )
    cleanup.enter(network.entered())
    return network


def test_an_unchanged_script_bursts_to_a_machine_that_never_had_slurm(home, cleanup, tmp_path):  # noqa: F811
    mirror = ("busybox", "httpd", "-f", "-p", f"{ENDPOINT}:80", "-h", CACHE / "public")
    cleanup(Box(home, tmp_path / "mirror.log", *mirror))
    login = LoginNode(cleanup, home)
    account = cleanup.enter(aws.harness(login.folder / "aws"))

    def wait(condition, timeout=600):
        try:
            return until(condition, timeout, every=2)
        except AssertionError as error:
            error.add_note(login.story())
            raise

    login.run(f"ln -s {sys.prefix} /apps/burstlane")
    login.run(code_of_step(2))
    login.write("/etc/slurm/slurm.conf", code_of_step(3), ">>")
    login.run(f"{SITE} restart >/dev/null 2>&1")
    config = (
        yaml.safe_load(code_of_step(6).replace("gw.example.org", ENDPOINT)) | account.top_keys()
    )
    config["pools"]["london"] |= account.pool_keys()
    # The rest is for the lab: its image is Debian's, it has no metadata service, and it is slow.
    config["pools"]["london"] |= {"metadata_url": "http://127.0.0.1:1", "join_timeout": "40m"}
    config["pools"]["london"] |= {"idle_timeout": 1, "poll_interval": 5}
    config["lanes"][0]["max_wait"] = 1
    config["pools"]["home"] |= {"start_within": "10m"}
    own_keys = {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/cgroup"}
    own_keys |= {"MessageTimeout": 60, "BatchStartTimeout": 120}
    config["pools"]["home"]["slurm"] |= {"scratch": "/scratch", "poll": 3}
    config["pools"]["home"]["slurm"]["rented"] = {"release": "22.05", "conf": own_keys}
    login.write("/etc/burstlane/burstlane.yaml", json.dumps(config))
    login.run(code_of_step(8).partition("sudo systemctl")[0] + "mkdir -m 1777 /scratch")
    login.start_unit("burstlane.service", account.env)
    wait(lambda: login.run(f"{BURSTLANE} nodes --all 2>&1 | grep gpu01 || true"))
    login.start_unit("burstlane-bridge.service", {})
    wait(lambda: "Nodes let in" in login.run("cat /var/log/burstlane-bridge.service.log"))
    # moto has no reaper, quotas or images, so only the checks of the cloud may fail.
    of_the_cloud = {"image", "launch", "network", "quota", "reaper", "firewall"}
    failures = login.failures("--pool=home")
    assert failures.keys() <= of_the_cloud, failures
    assert "succeeded" in login.run(f"{BURSTLANE} ps --all")

    login.as_ada(f"echo Ada >name.txt; printf %s {shlex.quote(SCRIPT)} >train.sbatch")
    login.as_ada("sbatch --gres=gpu:1 --output=/dev/null --wrap='sleep 3600'")
    job = login.as_ada(code_of_step(10)).split()[-1]
    (name,) = wait(account.nodes)
    machine = VirtualMachine(tmp_path / name, name, account.user_data(name), G5_XLARGE)
    home.ip(f"tuntap add {machine.tap} mode tap", f"link set {machine.tap} master cloud up")
    machine.power_on(home, MACHINE)
    cleanup.callback(machine.cut_power)

    def state():
        # Slurm's accounting hears of a new job some seconds late.
        return login.run(f"sacct -nXP -j {job} -o State,NodeList") or "PENDING"

    wait(lambda: not (machine.is_running and state().startswith(("PENDING", "RUNNING"))), 3000)
    assert state() == f"COMPLETED|{name}", login.story() + machine.console()[-2000:]
    greeting, seen, cgroup = login.as_ada(f"cat slurm-{job}.out").splitlines()
    assert (greeting, cgroup) == ("hello, Ada", "in Slurm's cgroup")
    assert re.fullmatch(r"ada has GPU 0 and \S+-cloud-amd64", seen)
    wait(lambda: not account.billing() and name not in login.run("sinfo --all -N"))
