"""These tests cover the Helm chart, with the server in a pod."""

import base64
import json
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
import yaml

from burstlane.client import Client
from burstlane.control.vault import KEY_VARIABLE
from burstlane.engines.kubernetes.api import path_of
from tests.support.kubernetes import BURSTLANE, CHART, HOST, HOST_PYTHON, PYTHON, TOOLS
from tests.support.live import until

pytestmark = pytest.mark.kubernetes


def claim(namespace, name, folder):
    """Return a claim that is bound to a folder, as a storage class would provide one."""
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
    volume = f"{namespace}-{name}"
    return (
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}}
        | {"spec": modes | {"capacity": size, "hostPath": {"path": str(folder)}}},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        | {"metadata": {"name": name, "namespace": namespace}}
        | {"spec": modes | {"resources": {"requests": size}, "volumeName": volume}},
    )


@contextmanager
def load_balancer(lab):
    """Stand in for the Service, which the lab can't route, and yield its port."""

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            (pod,) = lab.get("pods", "app.kubernetes.io/instance=prod")
            with socket.create_connection((pod["status"]["podIP"], 8750)) as server:
                threading.Thread(target=pump, args=(self.request, server), daemon=True).start()
                pump(server, self.request)

    with socketserver.ThreadingTCPServer((HOST, 0), Forward) as balancer:
        balancer.daemon_threads = True
        threading.Thread(target=balancer.serve_forever, daemon=True).start()
        yield balancer.server_address[1]
        balancer.shutdown()


def secret(lab, name, key):
    (found,) = lab.admin.items(
        path_of("secrets", "prod"), {"fieldSelector": f"metadata.name={name}"}
    )
    return base64.b64decode(found["data"][key]).decode()


def test_from_install_to_a_first_job_and_out_again(cluster, monkeypatch):
    lab = cluster.lab
    settings = {"image": PYTHON, "volumes": {"/store": {"claim": "store"}}}
    config = {"server": {"store": "/store"}, "teams": {"research": {}}, "min_cpus_per_gpu": 0}
    config["pools"] = {"home": {"engine": "kubernetes", "kubernetes": settings}}
    # The lab's image borrows this machine's Python.
    folders = {f"python-{index}": path for index, path in enumerate(HOST_PYTHON)}
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    mounts = [{"name": name, "mountPath": path, "readOnly": True} for name, path in folders.items()]
    server = {
        "volume": {"claim": "state"},
        "env": [{"name": "PATH", "value": "/bin"}],
        "extraVolumes": [*volumes, {"name": "s", "persistentVolumeClaim": {"claimName": "store"}}],
        "extraVolumeMounts": [*mounts, {"name": "s", "mountPath": "/store"}],
    }
    restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    lab.kubectl("create", "namespace", "prod")
    lab.create(*claim("prod", "state", cluster.shared), *claim("prod", "store", cluster.store))

    with load_balancer(lab) as port:
        server["url"] = f"https://{HOST}:{port}"
        values = {"image": BURSTLANE, "config": config, "server": server, "namespaces": restricted}
        try:
            lab.helm_install("prod", **values)
            lab.create(*claim("burstlane-research", "store", cluster.store))
            lab.kubectl("rollout", "status", "deployment/prod", "-n", "prod", "--timeout=180s")
            (cluster.folder / "ca.crt").write_text(secret(lab, "prod-tls", "ca.crt"))
            monkeypatch.setenv("BURSTLANE_CA_FILE", str(cluster.folder / "ca.crt"))
            with Client(server["url"], secret(lab, "prod", "token")) as client:
                until(lambda: len(client.nodes(owned_too=True)) == 2)
                client.submit(cluster.live.write("first", run="echo hello", gpus=1))
                assert client.wait("first", timeout=120)["state"] == "succeeded"
                assert b"".join(chunk.data for chunk in client.logs("first")) == b"hello\n"
                cluster.submit_held("true", 3, "research", name="too-big")
                until(lambda: any("too-big" in row["message"] for row in client.audit()))
        finally:
            lab.run(TOOLS / "helm", "uninstall", "prod", "-n", "prod", "--timeout=180s")
    (job,) = [job for job in lab.get("jobs") if job["metadata"]["name"] == "too-big"]
    assert job["spec"]["suspend"] is False


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "Set `image`"),
        ({"image": "i", "server": {"replicas": 2}}, "Two servers need PostgreSQL"),
        ({"image": "i", "config": {"pools": {"vms": {"cloud": "sandbox"}}}}, "vms is a sandbox"),
        ({"image": "i", "pool": "elsewhere"}, "has to have `engine: kubernetes`"),
    ],
)
def test_values_that_cannot_work_are_refused(kubernetes_lab, values, words):
    command = [TOOLS / "helm", "template", CHART, "-f", "-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode
    assert words in done.stderr


def test_every_server_gets_the_key_to_the_secrets_from_the_databases_secret(kubernetes_lab):
    values = json.dumps({"image": "i", "server": {"replicas": 2, "databaseSecret": "db"}})
    command = [TOOLS / "helm", "template", CHART, "-f", "-"]
    done = subprocess.run(command, input=values, capture_output=True, text=True, check=True)
    (server,) = (
        document
        for document in yaml.safe_load_all(done.stdout)
        if document and document["kind"] == "Deployment"
    )
    env = {
        variable["name"]: variable
        for variable in server["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    wanted = {"name": "db", "key": "secretsKey", "optional": True}
    assert env[KEY_VARIABLE]["valueFrom"] == {"secretKeyRef": wanted}
