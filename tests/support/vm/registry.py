"""This is a private container registry on the lab's internet: Debian's, with TLS and a password."""

import base64
import hashlib
import io
import json
import shutil
import ssl
import tarfile
import urllib.request

import trustme

from tests.support.live import until
from tests.support.machines import PATH
from tests.support.parts import missing
from tests.support.vm.machine import CACHE
from tests.support.vm.network import INTERNET

USER, PASSWORD = "reader", "open-sesame"
_PASSWORD_AS_BCRYPT = "$2b$04$r7TBaid0CY949vFz/V84R.iksOHwR18UY2GnnvfmyuRYPzCz/5BAK"
_PORT, _REPOSITORY = 5000, "team/tool"
_TYPES = "application/vnd.oci.image"


def serve_image(lab):
    """Return the name of an image that has only busybox, and the variable MADE_BY=the-image."""
    if not shutil.which("docker-registry", path=PATH):
        missing("docker-registry (`make test-vm` installs it)")
    folder = lab.folder / "registry"
    folder.mkdir()
    authority = trustme.CA.from_pem(
        (CACHE / "ca.pem").read_bytes(), (CACHE / "ca.key").read_bytes()
    )
    certificate = authority.issue_cert(INTERNET, "127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    (folder / "passwords").write_text(f"{USER}:{_PASSWORD_AS_BCRYPT}\n")
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": f"{folder}/data"}},
        "http": {"addr": f"127.0.0.1:{_PORT}", "tls": {"certificate": f"{pem}", "key": f"{pem}"}},
        "auth": {"htpasswd": {"realm": "lab", "path": f"{folder}/passwords"}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    lab.serve("docker-registry", "serve", folder / "config.yml")
    until(lambda: lab.network.internet.reaches("127.0.0.1", _PORT))
    with lab.network.internet.entered():
        _push_image()
    return f"{INTERNET}:{_PORT}/{_REPOSITORY}:1"


def _push_image():
    layer = _push_blob(f"{_TYPES}.layer.v1.tar", _busybox_layer())
    description = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin", "MADE_BY=the-image"], "Entrypoint": ["/bin/false"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPES}.manifest.v1+json",
        "config": _push_blob(f"{_TYPES}.config.v1+json", json.dumps(description).encode()),
        "layers": [layer],
    }
    _send("PUT", _url("manifests/1"), json.dumps(manifest).encode(), manifest["mediaType"])


def _busybox_layer():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as layer:
        layer.add(shutil.which("busybox", path=PATH), "bin/busybox")
        for name in ("sh", "cat", "id", "ls", "false"):
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            layer.addfile(link)
    return archive.getvalue()


def _push_blob(media_type, data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    place = _send("POST", _url("blobs/uploads/"), b"")["Location"]
    _send("PUT", f"{place}&digest={digest}", data)
    return {"mediaType": media_type, "digest": digest, "size": len(data)}


def _url(path):
    return f"https://127.0.0.1:{_PORT}/v2/{_REPOSITORY}/{path}"


def _send(method, url, data, media_type="application/octet-stream"):
    login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    headers = {"Authorization": f"Basic {login}", "Content-Type": media_type}
    request = urllib.request.Request(url, data, headers, method=method)
    trust = ssl.create_default_context(cafile=CACHE / "ca.pem")
    with urllib.request.urlopen(request, context=trust) as reply:
        return reply.headers
