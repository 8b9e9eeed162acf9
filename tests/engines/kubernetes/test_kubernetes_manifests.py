"""These tests cover the Job that is made for an attempt."""

import re
import subprocess

import pytest

from burstlane.engines.engine import Mount, OrderRefusedError
from burstlane.engines.kubernetes.engine import KubernetesEngine
from burstlane.engines.kubernetes.manifests import Manifests, orders_of
from burstlane.engines.kubernetes.marks import Marks
from burstlane.engines.kubernetes.placement import REQUIRED, PodPlacement
from burstlane.model.config.config import Config, parse_config
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer, Shape
from tests.support.kubernetes_objects import OURS, config, node, order, pod, snapshot
from tests.support.policy import burst


def pod_for(wanted, seen=None, pool=None, **settings):
    whole = config(pool, **settings)
    manifests = Manifests(whole, OURS, PodPlacement(whole.pools["home"].kubernetes, OURS))
    return manifests.job(wanted, seen or snapshot())["spec"]["template"]["spec"]


def demands(spec):
    (term,) = spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    return {expression["key"]: expression.get("values") for expression in term["matchExpressions"]}


def test_a_pod_at_home_is_held_to_the_nodes_that_suit_it_and_off_rented_ones():
    seen = snapshot(
        [node(name, {"pool": "ml", "kubernetes.io/hostname": f"{name}.lan"}) for name in "ab"]
    )
    anywhere = pod_for(order(among=("a", "b")), seen, node_selector={"pool": "ml"})
    assert demands(anywhere) == {"pool": ["ml"], "burstlane/node": None}
    assert "burstlane/rented" not in str(anywhere["tolerations"])
    assert demands(pod_for(order(among=("b",)), seen))["kubernetes.io/hostname"] == ["b.lan"]


def test_a_pod_on_a_rented_node_asks_no_more_than_its_share_of_what_is_left_there():
    rented = node("ip-1", {"burstlane/node": "london-1"}, gpus=2)
    seen = snapshot([rented], [pod(on="ip-1", made_by="DaemonSet/d", cpu="1", memory="4Gi")])
    half = Shape(1, None, 0, 4000, 2**35, 0)
    spec = pod_for(order(nodes=("london-1",), needs=half), seen, node_selector={"pool": "ml"})
    (main,) = spec["containers"]
    assert demands(spec) == {"burstlane/owner": [OURS.owner], "burstlane/node": ["london-1"]}
    assert main["resources"]["requests"] == {"cpu": "3500m", "memory": str(30 * 2**30)}
    assert {"name": "BURSTLANE_NODE_NAMES", "value": "ip-1=london-1"} in main["env"]


def test_a_pod_sees_only_the_paths_that_it_asked_for():
    mounts = [("/data/claims", True), ("/nfs/a", True), ("/shared/link", True), ("/store", False)]
    spec = pod_for(
        order(mounts=tuple(Mount(*mount) for mount in mounts)),
        pool={"mounts": ["/data", "/nfs", "/shared"], "cache": "/cache"},
        volumes={"/data": {"claim": "data", "read_only": True}, "/nfs": {"nfs": "filer:/export"}},
    )
    sources = {volume.pop("name"): volume for volume in spec["volumes"]}
    assert [
        (mount["mountPath"], sources[mount["name"]], mount.get("subPath"), mount["readOnly"])
        for mount in spec["containers"][0]["volumeMounts"]
        if mount["name"].startswith("volume-")
    ] == [
        ("/cache", {"hostPath": {"path": "/cache"}}, "default", False),
        ("/data/claims", {"persistentVolumeClaim": {"claimName": "data"}}, "claims", True),
        ("/nfs/a", {"nfs": {"server": "filer", "path": "/export"}}, "a", False),
        ("/shared/link", {"hostPath": {"path": "/shared"}}, "link", False),
        ("/store", {"hostPath": {"path": "/store"}}, None, True),
    ]


def test_what_cannot_be_a_pod_is_refused_with_the_fix():
    with pytest.raises(OrderRefusedError, match="supervisor_image"):
        pod_for(order(), supervisor_image=None)
    with pytest.raises(OrderRefusedError, match="can't mount /burstlane/x"):
        pod_for(order(mounts=(Mount("/burstlane/x", True),)))
    with pytest.raises(OrderRefusedError, match="holds 1 MiB"):
        orders_of(order(secrets={"BIG": "x" * 2**20}))


def test_names_are_valid_and_apart():
    keys = ["a.0.1", "a-0.1", "a" * 46 + ".0.1", "a" * 46 + ".0.2"]
    names = [
        Marks(installation, "Big_Pool.").job_name(key)
        for key in keys
        for installation in ("one", "two")
    ]
    assert len(set(names)) == 8
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,55}[a-z0-9]", name) for name in names)


def joined_by(join, tmp_path):
    pools = {"home": {"engine": "kubernetes", "kubernetes": {"join": join}}}
    pools["london"] = burst(boot_command="true", kill_command="true")
    whole = Config.model_validate({"server": {"store": "/store"}, "pools": pools})
    return KubernetesEngine("home", whole, tmp_path, "abc123")


def test_the_join_script_registers_the_node_already_tainted(tmp_path):
    engine = joined_by("echo $BURSTLANE_NODE_NAME $BURSTLANE_KUBELET_ARGS", tmp_path)
    offer = Offer("london", "t", "z", "spot", 1, Shape(1, None, 0, 0, 0, 0), 0)
    script = engine.join("London_1", offer)
    name, labels, taints = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert re.fullmatch("london-1-[0-9a-f]+", name)
    assert labels == "--node-labels=burstlane/owner=home-abc123,burstlane/node=London_1"
    assert taints == "--register-with-taints=burstlane/rented=home-abc123:NoSchedule"
    with pytest.raises(InputError, match=r"kubernetes\.join"):
        joined_by(None, tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("namespaces: {default: Big_Team}", "not a namespace's name"),
        ("volumes: {data: {claim: a}}", "not an absolute path"),
        ("volumes: {/burstlane/x: {claim: a}}", "for itself"),
        ("volumes: {/data: {claim: a, nfs: 'b:/c'}}", "exactly one"),
        ("tolerations: [{key: burstlane/rented}]", "burstlane's own"),
        ("node_selector: {zone: []}", "no node can match"),
        ("user: 0", "user"),
        ("supervisor_image: a, supervisor_path: /b", "not both"),
    ],
)
def test_bad_settings_are_refused_with_their_place(settings, words):
    text = f"mode: observe\npools:\n  home: {{engine: kubernetes, kubernetes: {{{settings}}}}}\n"
    with pytest.raises(InputError, match=rf"(?s)burstlane\.yaml.*3.*{words}"):
        parse_config(text, "burstlane.yaml")
