"""A stock machine joins Kubernetes by WireGuard and the shipped script, and runs a pod."""

import json

import pytest

from tests.support.live import until
from tests.support.machines import Box, Network, cleanup  # noqa: F401
from tests.support.parts import missing
from tests.support.s3 import s3_port  # noqa: F401
from tests.support.sites import ENDPOINT, HOME, TUNNEL, Site
from tests.support.vm import kubeadm
from tests.support.vm.machine import CACHE, Hardware, VirtualMachine
from tests.support.vm.network import gateway_of

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.kubernetes]

ADDRESS, IMAGE = "198.51.100.10", f"{ENDPOINT}/busybox:lab"
# It says what it runs on, and that it has a network of its own.
LOOK_AROUND = "{ uname -r; ip -4 address show eth0; } >/dev/termination-log"


def boot(site, closing, name):
    machine = VirtualMachine(site.folder / name, name, site.aws.user_data(name), Hardware())
    site.host.ip(
        f"tuntap add {machine.tap} mode tap",
        f"link set {machine.tap} master cloud up",
        f"address add {gateway_of(ADDRESS)}/32 dev cloud",
    )
    machine.power_on(site.host, ADDRESS)
    closing.callback(machine.cut_power)
    return machine


@pytest.mark.timeout(3600)
def test_a_stock_machine_joins_with_kubeadm_and_runs_a_pod(
    s3_port,  # noqa: F811
    kubernetes_cluster,
    cleanup,  # noqa: F811
    tmp_path,
):
    if not any(CACHE.glob("public/debian/containernetworking-plugins_*")):
        missing("The VM lab's packages for joined nodes (`make test-vm` stocks them)")
    cluster, lab = kubernetes_cluster, kubernetes_cluster.lab
    home = cleanup(Network.current())
    cleanup.callback(home.ip, f"route flush {TUNNEL}")
    (tmp_path / "site").mkdir()
    site = Site(cleanup, home, tmp_path / "site", s3_port)
    mirror = ("busybox", "httpd", "-f", "-p", f"{ENDPOINT}:80", "-h", CACHE / "public")
    cleanup(Box(site.host, tmp_path / "mirror.log", *mirror))
    cleanup.enter(kubeadm.serving_downloads(lab, site.host, ENDPOINT))
    lab.create(kubeadm.network_plug_in(IMAGE))
    cleanup.callback(lab.kubectl, "delete", "daemonset", "network", "-n", "kube-system")

    (command := tmp_path / "join-command").write_text(kubeadm.join_command(lab, tmp_path))
    joining = {"command_file": str(command), "pause_image": IMAGE}
    joining["downloads"] = f"https://{ENDPOINT}/release"
    # An emulated machine on a busy one may miss its heartbeats for minutes.
    settings = {"join": None, "kubeadm": joining, "node_timeout": "10m", "pull_timeout": "20m"}
    pool = cluster.home | {"kubernetes": cluster.settings | settings, "start_within": "10m"}
    # The lab has no GPU, so it rents a machine without.
    with (site.aws.folder / "aws-prices.csv").open("a") as prices:
        prices.write("aws,eu-west-2,m5.large,,0,2,8,0.11,0.04\n")
    live = site.up(
        pool,
        {"engine": f"{HOME}:443"},
        london={"types": ["m5.large"], "join_timeout": "40m", "idle_timeout": "1m"},
        lanes=[{"name": "away", "pools": ["london"]}],
    )
    job = cluster.job("look", LOOK_AROUND, 0, "burstlane-default", suspend=True)
    job["metadata"]["labels"] = {"burstlane/adopt": "true"}
    job["spec"]["template"]["spec"]["containers"][0]["image"] = IMAGE
    job["spec"]["template"]["spec"]["tolerations"] = [{"effect": "NoExecute", "operator": "Exists"}]
    lab.create(job)

    (name,) = site.wait(site.aws.nodes, 600)
    machine = boot(site, cleanup, name)
    until(lambda: not machine.is_running or live.client.workload("look")["ended"], 3000, every=2)
    workload = live.client.workload("look")
    assert workload["state"] == "succeeded", site.story() + machine.console()[-2000:]

    (pod,) = lab.get("pods", "job-name=look")
    said = pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"]
    assert "cloud-amd64" in said and "inet 10.244.9." in said
    (node,) = lab.get("nodes", f"burstlane/node={name}")
    assert pod["spec"]["nodeName"] == node["metadata"]["name"]
    assert node["status"]["nodeInfo"]["kubeletVersion"] == kubeadm.release_of(lab)
    assert "burstlane/rented" in [taint["key"] for taint in node["spec"]["taints"]]
    assert '"address": "10.251.' in json.dumps(node["status"]["addresses"])
    assert command.read_text().split()[4] not in site.aws.user_data(name)
    site.wait(lambda: name not in cluster.node_names() and not site.aws.billing(), 600)
