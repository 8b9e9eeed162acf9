"""This is a real Kubernetes cluster, in which burstlane has only the rights that its Helm chart
grants.

The cluster has a network of its own. A test that asks for it is moved into that network, and so is
every thread and process that the test starts.
"""

import ctypes
import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from burstlane.engines.kubernetes.api import KubernetesApi, path_of
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.runtime import pack
from tests.support.live import Live, until
from tests.support.parts import REPOSITORY, missing

SCRIPT = Path(__file__).with_name("kubernetes-lab.sh")
TOOLS = REPOSITORY / ".tools/kubernetes/bin"
CHART = REPOSITORY / "charts/burstlane"
HOST = "10.200.0.1"
HOME_NODES = ("home-a", "home-b")
TEAMS = ("default", "vision", "speech")
POD_USER = 65532
# With HOST_PYTHON among its `paths`, a pod runs this very Python and all that is installed in it.
HOST_PYTHON = sorted({"/usr", sys.base_prefix, sys.prefix, str(REPOSITORY / "src")})
BUSYBOX, EMPTY, PYTHON, BURSTLANE = (
    f"localhost/{name}:lab" for name in ("busybox", "empty", "python", "burstlane")
)
_JOINING = "$BURSTLANE_NODE_NAME $BURSTLANE_GPUS $BURSTLANE_KUBELET_ARGS"
_CLONE_NEWNET = 0x40000000


class Lab:
    """The lab starts and stops the cluster, and acts on it as its administrator."""

    def __init__(self, folder: Path):
        self.folder, self.supervisor = folder, folder / "image/opt/burstlane/supervisor"
        self.admin_kubeconfig = folder / "k8s/pki/admin.conf"
        self.kubeconfig = folder / "burstlane.conf"
        self.admin = KubernetesApi(lambda: sign_in(str(self.admin_kubeconfig), None))
        self.env = os.environ | {
            "LAB_DIR": str(folder),
            "KUBECONFIG": str(self.admin_kubeconfig),
            "KUBECACHEDIR": str(folder / "cache"),
            "PATH": f"{TOOLS}:{os.environ['PATH']}",
        }

    def up(self):
        with ThreadPoolExecutor() as pool:
            started = pool.submit(self.script, "up")
            pack(self.supervisor)
            started.result()
        self._add_images()
        with self.network(), ThreadPoolExecutor() as pool:
            nodes = pool.map(self.add_home_node, HOME_NODES)
            config = {"teams": {team: {} for team in TEAMS}}
            london = {"cloud": "sandbox", "boot_command": "true"}
            config["pools"] = {"home": {"engine": "kubernetes"}, "london": london}
            self.helm_install("burstlane", config=config, server={"enabled": False})
            self.write_kubeconfig(self.kubeconfig, token=self.token("burstlane"))
            list(nodes)

    def down(self):
        self.admin.close()
        self.script("down")

    @contextmanager
    def network(self):
        pid = (self.folder / "k8s/pid/network").read_text().split()[0]
        with (
            Path("/proc/thread-self/ns/net").open() as own,
            Path(f"/proc/{pid}/ns/net").open() as theirs,
        ):
            _enter(theirs)
            try:
                yield
            finally:
                _enter(own)

    def run(self, *words, stdin=None, expect=0):
        done = subprocess.run(
            [*map(str, words)], env=self.env, input=stdin, capture_output=True, text=True
        )
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done.stdout if done.returncode == 0 else done.stdout + done.stderr

    def script(self, *words):
        return self.run(SCRIPT, *words)

    def kubectl(self, *words, **options):
        return self.run(TOOLS / "kubectl", *words, **options)

    def create(self, *manifests, expect=0):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        return self.kubectl("create", "-f", "-", stdin=listed, expect=expect)

    def get(self, kind, selector=""):
        return self.admin.items(path_of(kind), {"labelSelector": selector})

    def delete_all(self, kind, **options):
        for item in self.get(kind):
            about = item["metadata"]
            self.admin.delete(path_of(kind, about["namespace"], about["name"]), **options)

    def helm_install(self, release, *words, **values):
        """Each release has a namespace of its own name."""
        where = ["--namespace", release, "--create-namespace"]
        command = [TOOLS / "helm", "upgrade", "--install", release, CHART, *where, "-f", "-"]
        return self.run(*command, *words, stdin=json.dumps(values))

    def token(self, release):
        return self.kubectl("create", "token", release, "-n", release, "--duration=6h").strip()

    def write_kubeconfig(self, file, server=f"https://{HOST}", **user):
        cluster = {"server": server, "certificate-authority": f"{self.folder}/k8s/pki/ca.crt"}
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
        }
        file.write_text(json.dumps(config))
        return str(file)

    def add_home_node(self, name):
        self.script("add-node", name, 2, "--node-labels=nvidia.com/gpu.product=NVIDIA-A100-40GB")

    def _add_images(self):
        # As the Dockerfile's, except that its `burstlane` is the one on this machine.
        _write_program(self.folder / "image/bin/burstlane", f"{sys.executable} -m burstlane")
        self.script("add-image", BURSTLANE, self.folder / "image")

        # A user's image: a C library, and a `python` borrowed from the supervisor's.
        tree, at = self.folder / "python", "/burstlane/supervisor"
        for name in ("python", "python3"):
            loader = f"{at}/lib/loader --library-path {at}/lib"
            _write_program(tree / "usr/bin" / name, f"{loader} {at}/python -u")
        libraries = tree / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
        shutil.copytree(self.supervisor / "lib", libraries, ignore=shutil.ignore_patterns("libpy*"))
        (tree / "usr/lib64").mkdir()
        for name in ("lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"):
            shutil.copy(libraries / "loader", tree / "usr" / name)
        self.script("add-image", PYTHON, tree)
        self.script("add-image", EMPTY, "--empty")


class KubernetesCluster:
    """This is one test's use of the lab: two nodes with two GPUs each, put back afterwards."""

    def __init__(self, lab: Lab, folder: Path):
        self.lab, self.folder, self._numbers = lab, folder, itertools.count()
        self.store, self.shared = _pods_folder(folder / "store"), _pods_folder(folder / "shared")
        self.live = _Server(folder)
        script = f"LAB_DIR={lab.folder} {SCRIPT}"
        self._killed = set()
        self.settings = {
            "kubeconfig": str(lab.kubeconfig),
            "image": PYTHON,
            "supervisor_image": BURSTLANE,
            "node_timeout": "1s",
            "join": f"{script} add-node {_JOINING}",
        }
        self.home = {"engine": "kubernetes", "country": "GB", "on_prem": True}
        self.home |= {"mounts": [str(self.shared), *HOST_PYTHON], "kubernetes": self.settings}
        self.config = {"server": {"store": str(self.store)}, "pools": {"home": self.home}}
        self.config["min_cpus_per_gpu"] = 0
        self.burst = {
            "boot_command": 'sh "$BURSTLANE_JOIN_SCRIPT"',
            "kill_command": f'{script} kill-node "$BURSTLANE_NODE"',
        }

    def burst_hiding(self, *folders):
        """Return the keys in `burst`, for nodes on which these folders are empty."""
        hide = f"LAB_HIDE={':'.join(map(str, folders))}"
        return self.burst | {"boot_command": f"{hide} {self.burst['boot_command']}"}

    def node_names(self):
        return sorted(node["metadata"]["name"] for node in self.lab.get("nodes"))

    def kill_node(self, name):
        self._killed.add(name)
        self.lab.script("kill-node", name)

    def listing(self):
        """Return all that the built-in `view` role can read."""
        kinds = "jobs,pods,events,configmaps,nodes"
        return self.lab.kubectl("get", kinds, "-A", "-o", "yaml")

    def occupy(self, gpus_per_node, nodes):
        """Start somebody else's job, and return a function that ends it."""
        name = f"theirs-{next(self._numbers)}"
        job = self.job(name, "exec sleep 1000", gpus_per_node, "default", parallelism=nodes)
        apart = {"labelSelector": {"matchLabels": {"job-name": name}}}
        apart["topologyKey"] = "kubernetes.io/hostname"
        job["spec"]["template"]["spec"]["affinity"] = {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        }
        self.lab.create(job)

        def has_been_considered():
            pods = self.lab.get("pods", f"job-name={name}")
            return len(pods) == nodes and all(pod["status"].get("conditions") for pod in pods)

        until(has_been_considered)
        return lambda: self.lab.kubectl("delete", "job", name, "--ignore-not-found")

    def submit_held(self, command, gpus, team, name=None, **spec):
        name = name or f"held-{next(self._numbers)}"
        job = self.job(name, command, gpus, f"burstlane-{team}", suspend=True, **spec)
        job["metadata"]["labels"] = {"burstlane/adopt": "true"}
        if str(self.shared) in command:
            pod, path = job["spec"]["template"]["spec"], str(self.shared)
            pod["volumes"] = [{"name": "shared", "hostPath": {"path": path}}]
            pod["containers"][0]["volumeMounts"] = [{"name": "shared", "mountPath": path}]
        self.lab.create(job)

    def job(self, name, command, gpus, namespace, **spec):
        """Return a Job as people write them."""
        container = {"name": "main", "image": BUSYBOX, "command": ["sh", "-c", command]}
        container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
        pod = {"restartPolicy": "Never", "containers": [container]}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name, "namespace": namespace},
            "spec": {"backoffLimit": 0, **spec}
            | {"template": {"spec": pod | {"terminationGracePeriodSeconds": 1}}},
        }

    def _is_cleared(self):
        self.lab.delete_all("jobs", propagationPolicy="Background")
        self.lab.delete_all("pods", gracePeriodSeconds=0)
        return not (self.lab.get("jobs") or self.lab.get("pods"))

    def close(self):
        lab = self.lab
        try:
            self.live.close()
        finally:
            until(self._is_cleared)
            booted = {file.name.removeprefix("node-") for file in lab.folder.glob("k8s/pid/node-*")}
            for name in ({*self.node_names(), *booted} - set(HOME_NODES)) | self._killed:
                lab.script("kill-node", name)
                lab.admin.delete(path_of("nodes", name=name))
            for name in self._killed & set(HOME_NODES):
                lab.add_home_node(name)


class _Server(Live):
    """This server listens where pods can reach it."""

    def command(self, *words, expect=0):
        if words[0] == "up":
            words = (*words, "--host", HOST, "--plain-http")
        return super().command(*words, expect=expect)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _write_program(file, command):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    file.chmod(0o755)


def _pods_folder(path):
    path.mkdir()
    os.chown(path, POD_USER, POD_USER)
    path.chmod(0o2775)
    return path


@contextmanager
def running_lab():
    with tempfile.TemporaryDirectory(prefix="burstlane-k8s-") as folder:
        lab = Lab(Path(folder))
        try:
            lab.up()
            yield lab
        finally:
            lab.down()


@pytest.fixture(scope="session")
def kubernetes_lab():
    if os.geteuid() or not (TOOLS / "helm").exists():
        missing("Kubernetes (run scripts/install-kubernetes.sh, and the tests, as root)")
    with running_lab() as lab:
        yield lab


@pytest.fixture
def kubernetes_cluster(kubernetes_lab, tmp_path):
    with kubernetes_lab.network():
        cluster = KubernetesCluster(kubernetes_lab, tmp_path)
        yield cluster
        cluster.close()
