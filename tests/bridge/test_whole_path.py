"""From a full cluster to a rented machine and back, by moto, the boot script and WireGuard."""

import json
import pwd
import re
import shlex

import pytest

from burstlane.engines.slurm.isolation import prolog_script
from tests.support import kubernetes
from tests.support.machines import Network
from tests.support.s3 import s3_port  # noqa: F401
from tests.support.sites import HOME, LISTED, TUNNEL, UNLISTED, Site
from tests.support.slurm import OTHER_USER, USER, SmallLab, require_slurm, running_lab

pytestmark = [pytest.mark.bridge, pytest.mark.cloud]

HOME_ONLY = {"name": "home", "pools": ["home"]}
# It saves only when it is told to, so a resumed step shows that the notice reached it.
TRAINING = """
file=$BURSTLANE_CHECKPOINT_DIR/step
if [ -e "$file" ]; then echo "resumed from $(cat "$file") in $BURSTLANE_POOL"; exit; fi
trap 'echo 17 >"$file"; exit' TERM
echo "training in $BURSTLANE_POOL at $BURSTLANE_ADDRESS as $(id -un)"
while sleep 0.5; do :; done
"""


def running(site, machine, name):
    def has_begun():
        assert site.live.client.workload(name)["ended"] is None, site.live.log(name)
        assert not machine.is_off
        return "training in london" in site.live.log(name)

    site.wait(has_begun)


def reclaim_and_resume(site, machine, name, make_room):
    live = site.live
    live.up(**json.loads((site.folder / "burstlane.yaml").read_text()) | {"lanes": [HOME_ONLY]})
    site.notices[machine.name].set()
    site.wait(lambda: machine.is_off)
    assert "Drained: reclaimed" in machine.log()
    make_room()
    site.wait(lambda: live.client.workload(name)["ended"])
    assert "resumed from 17 in home" in live.log(name)
    assert [(attempt["pool"], attempt["state"]) for attempt in live.attempts(name)] == [
        ("london", "reclaimed"),
        ("home", "succeeded"),
    ]
    site.wait(lambda: not live.client.nodes() and not site.peers())
    assert site.aws.billing() == []


def status_of(site, machine, token, path, body=None):
    """Of a call that the machine makes through its tunnel."""
    words = ["curl", "-s", "-o/dev/null", "-w%{http_code}", "--cacert", "/run/burstlane/ca.pem"]
    words += ["-H", f"Authorization: Bearer {token}", f"{site.url}/v1{path}"]
    words += ["--json", json.dumps(body)] if body else []
    return int(machine.run(shlex.join(words)))


@pytest.mark.slurm
def test_a_job_overflows_from_slurm_to_aws_is_reclaimed_and_resumes(cleanup, tmp_path, s3_port):  # noqa: F811
    require_slurm()
    home = cleanup(Network.new())
    home.ip(f"address add {HOME}/24 dev lo")
    cleanup.enter(home.entered())
    networks, prolog = ["10.200.0.0/24", TUNNEL], tmp_path / "prolog"
    prolog.write_text(prolog_script(networks))
    prolog.chmod(0o755)
    settings = {"LAB_ADDRESS": HOME, "LAB_PORT": "6817", "LAB_PROLOG": str(prolog)}
    lab = cleanup.enter(running_lab(SmallLab, **settings))
    theirs = lab.sbatch("sleep 900", "--gres=gpu:2", user=OTHER_USER)
    site = Site(cleanup, home, tmp_path, s3_port)
    closed, allowed = (home.listen(HOME).getsockname()[1] for _ in range(2))
    slurm = {"conf": str(lab.conf), "user": USER, "controller": HOME, "isolated_networks": networks}
    slurm |= {"munge_socket": str(lab.munge_socket), "munge_key": str(lab.state / "munge.key")}
    slurm["rented"] = {"release": lab.release}
    live = site.up(
        {"engine": "slurm", "country": "GB", "on_prem": True, "slurm": slurm},
        {"allow": f"{HOME}:{allowed}", "setup": "! cat /broken 2>/dev/null"},
    )
    site.wait(lambda: lab.field(theirs, "State") == "RUNNING" and live.client.nodes(owned_too=True))
    live.submit("train", TRAINING, gpus=1, checkpoint="auto", tier="uk-only", market="spot")

    broken = site.next_machine("echo the mount is away >/broken").boot()
    site.wait(lambda: broken.is_off and live.client.workload("train")["warnings"])
    assert "code 1: the mount is away" in live.client.workload("train")["warnings"][0]

    # The image has a user with the job's uid, as a cloud's has, and knows nothing of the lab.
    uid = pwd.getpwnam(USER).pw_uid
    image = f"mknod -m 666 /dev/nvidia0 c 1 3; echo ubuntu:x:{uid}:{uid}::/: >>/etc/passwd"
    machine = site.next_machine(image).boot()
    running(site, machine, "train")
    assert f"as {USER}" in live.log("train")

    script = site.aws.user_data(machine.name)
    token = re.search(r"^TOKEN=(\w+)$", script, re.MULTILINE)[1]
    first_deadline = int(re.search(r"^DEADLINE=(\d+)$", script, re.MULTILINE)[1])
    assert int(machine.run("cat /run/burstlane/deadline")) > first_deadline + 1000
    (key,) = site.peers()
    assert machine.run("wg pubkey </run/burstlane/wireguard.key") == key
    application = {"claim": "0" * 64, "public_key": "A" * 43 + "="}
    assert status_of(site, machine, token, f"/nodes/{machine.name}/enrol", application) == 403
    assert status_of(site, machine, token, f"/nodes/{machine.name}/supervisor") == 403
    assert status_of(site, machine, token, f"/nodes/{machine.name}/sync", {"sealed": False}) == 401
    assert status_of(site, machine, (live.home / "token").read_text().strip(), "/nodes") == 403
    site.wait(lambda: not machine.network.reaches("198.51.100.1", 51820))
    assert {finding["level"] for finding in live.json("bridge", "status")} == {"ok"}

    assert all(
        "burstlane_users" in network.run("nft", "list", "tables")
        for network in (home, machine.network)
    )
    assert machine.network.reaches(LISTED, site.internet_port)
    assert not machine.network.reaches(UNLISTED, site.internet_port)
    # Home's ports are closed at home, whatever root on the node does to the node's own rules.
    machine.run("nft flush ruleset")
    assert machine.network.reaches(UNLISTED, site.internet_port)
    assert machine.network.reaches(HOME, allowed)
    assert not machine.network.reaches(HOME, closed)
    assert not machine.network.reaches("10.251.0.1", site.internet_port)
    address = machine.run("ip -br -4 address show burstlane0").split()[-1].partition("/")[0]
    assert home.reaches(*machine.network.listen(address).getsockname())
    assert f"NodeAddr={address} " in lab.run("scontrol", "show", "node", machine.name)
    assert f"at {address}" in live.log("train")  # where the gateway would look for a replica

    reclaim_and_resume(site, machine, "train", lambda: lab.run("scancel", theirs))
    site.wait(lambda: machine.name not in lab.node_names())


@pytest.mark.kubernetes
def test_the_same_boot_path_joins_kubernetes(s3_port, kubernetes_cluster, cleanup, tmp_path):  # noqa: F811
    cluster, lab = kubernetes_cluster, kubernetes_cluster.lab
    home = cleanup(Network.current())
    cleanup.callback(home.ip, f"route flush {TUNNEL}")
    make_room = cluster.occupy(2, 2)
    (tmp_path / "site").mkdir()
    site = Site(cleanup, home, tmp_path / "site", s3_port)
    # As a network plugin does, for what leaves the cluster.
    masquerade = "add table ip lab; add chain ip lab out { type nat hook postrouting priority 0; };"
    masquerade += " add rule ip lab out oifname burstlane0 masquerade"
    join = f"LAB_DIR={lab.folder} {kubernetes.SCRIPT} join $BURSTLANE_NODE_NAME"
    join = f"nft '{masquerade}'\n{join} $BURSTLANE_NODE_ADDRESS $BURSTLANE_KUBELET_ARGS"
    pool = cluster.home | {"kubernetes": cluster.settings | {"join": join}}
    live = site.up(pool, {"engine": f"{HOME}:443"}, signed=True, min_cpus_per_gpu=0)
    site.wait(lambda: live.client.nodes(owned_too=True))
    live.submit("train", TRAINING, gpus=1, checkpoint="auto", market="spot")

    # This image has the supervisor already, so it downloads none.
    machine = site.next_machine(f"mkdir /opt/burstlane; ln -s {lab.supervisor} /opt/burstlane/")
    assert "kubernetes-lab" not in site.aws.user_data(machine.name)
    state = lab.folder / "k8s"
    seen = [kubernetes.SCRIPT.parent, kubernetes.TOOLS.parent, lab.supervisor, state]
    written = [state / "node" / machine.name, "/sys/fs/cgroup", "/var/lib", "/var/log"]
    paths = [*(f"ro:{path}" for path in seen), *(f"rw:{path}" for path in written)]
    lab.script("boot", machine.name, machine.network.path, *machine.command(*paths))
    machine.init = int((state / f"pid/node-{machine.name}").read_text().split()[0])
    site.wait(lambda: machine.is_off or machine.name in cluster.node_names())
    lab.script("add-gpus", machine.name, 1)
    running(site, machine, "train")

    assert machine.network.reaches(UNLISTED, site.internet_port)  # Its work is not restricted.
    assert not machine.network.reaches(*home.listen(HOME).getsockname())
    reclaim_and_resume(site, machine, "train", make_room)
    site.wait(lambda: machine.name not in cluster.node_names())
