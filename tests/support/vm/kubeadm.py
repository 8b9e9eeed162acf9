"""This module makes the Kubernetes lab look as if kubeadm had made it, and serves its downloads.

kubeadm's own phases write the cluster's side. One HTTPS server stands in for the site with
Kubernetes' releases and for a public registry.
"""

import hashlib
import json
import ssl
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from tests.support.kubernetes import HOST, TOOLS
from tests.support.vm.machine import CACHE

_TYPES = "application/vnd.oci.image"
_BYTES = "application/octet-stream"


def release_of(lab):
    return lab.admin.get("/version")["gitVersion"]


def join_command(lab, folder):
    """Return what an administrator's `kubeadm token create --print-join-command` prints."""
    pki = lab.admin_kubeconfig.parent
    admin = {"client-certificate": f"{pki}/admin.crt", "client-key": f"{pki}/admin.key"}
    kubeconfig = lab.write_kubeconfig(folder / "admin.conf", f"https://{HOST}:443", **admin)
    first_node = {
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": HOST, "bindPort": 443},
        "nodeRegistration": {"criSocket": "unix:///absent.sock"},
    }
    cluster = {"kind": "ClusterConfiguration", "kubernetesVersion": release_of(lab)}
    cluster["networking"] = {"serviceSubnet": "10.200.255.0/24"}
    parts = ({"apiVersion": "kubeadm.k8s.io/v1beta4"} | part for part in (first_node, cluster))
    (config := folder / "kubeadm.yaml").write_text("\n---\n".join(map(json.dumps, parts)))
    kubeadm, access = TOOLS / "kubeadm", f"--kubeconfig={kubeconfig}"
    for phase in (("upload-config", "all"), ("bootstrap-token",)):
        lab.run(kubeadm, "init", "phase", *phase, f"--config={config}", access)
    return lab.run(kubeadm, "token", "create", "--print-join-command", access)


def network_plug_in(image):
    """Return a DaemonSet that does a network plug-in's least job: it configures the node's CNI."""
    addresses = {"type": "host-local", "subnet": "10.244.9.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    plug_in = {"type": "bridge", "isGateway": True, "ipMasq": True, "ipam": addresses}
    config = json.dumps({"cniVersion": "0.4.0", "name": "lab", "plugins": [plug_in]})
    container = {
        "name": "main",
        "image": image,
        "command": ["sh", "-c", 'echo "$0" >/cni/lab.conflist; exec sleep 9999', config],
        "volumeMounts": [{"name": "cni", "mountPath": "/cni"}],
    }
    rented = {"matchExpressions": [{"key": "burstlane/node", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [rented]}}
    folder = {"path": "/etc/cni/net.d", "type": "DirectoryOrCreate"}
    pod = {
        "hostNetwork": True,
        "affinity": {"nodeAffinity": required},
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [{"name": "cni", "hostPath": folder}],
    }
    labels = {"app": "network"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "network", "namespace": "kube-system"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


@contextmanager
def serving_downloads(lab, network, address):
    """Serve kubeadm and the kubelet below /release, and the image `address`/busybox:lab."""
    files = _programs(lab) | _image(lab)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            kind, data = files.get(self.path.partition("?")[0], (_BYTES, b""))
            self.send_response(200 if data else 404)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Docker-Content-Digest", _digest(data))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    authority = trustme.CA.from_pem(*((CACHE / name).read_bytes() for name in ("ca.pem", "ca.key")))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(address).configure_cert(context)
    with network.entered():
        server = ThreadingHTTPServer((address, 443), Handler, bind_and_activate=False)
    with server:
        server.socket.bind((address, 443))
        server.server_activate()
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _programs(lab):
    files = {}
    for name in ("kubeadm", "kubelet"):
        path = f"/release/{release_of(lab)}/bin/linux/amd64/{name}"
        data = (TOOLS / name).read_bytes()
        files[path] = _BYTES, data
        files[f"{path}.sha256"] = _BYTES, hashlib.sha256(data).hexdigest().encode()
    return files


def _image(lab):
    files = {}

    def blob(kind, data):
        files[f"/v2/busybox/blobs/{_digest(data)}"] = _BYTES, data
        return {"mediaType": f"{_TYPES}.{kind}", "digest": _digest(data), "size": len(data)}

    with tarfile.open(lab.folder / "k8s/images/localhost-busybox-lab.tar") as archive:
        config = blob("config.v1+json", archive.extractfile("config.json").read())
        layer = blob("layer.v1.tar", archive.extractfile("layer.tar").read())
    kind = f"{_TYPES}.manifest.v1+json"
    manifest = {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]}
    data = json.dumps(manifest).encode()
    return files | {
        f"/v2/busybox/manifests/{name}": (kind, data) for name in ("lab", _digest(data))
    }


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
