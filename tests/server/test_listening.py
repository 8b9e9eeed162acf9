"""These tests cover the flags that say where and how the server listens."""

import ssl
from contextlib import suppress

import pytest
import trustme

from burstlane.client import BurstlaneError, Client
from burstlane.model.errors import InputError
from burstlane.server.addresses import ListenFlags, listen, with_own_certificate
from tests.support.live import until
from tests.support.policy import burst, home


@pytest.fixture
def files(tmp_path):
    authority = trustme.CA()
    ours, other = authority.issue_cert("127.0.0.1"), authority.issue_cert("127.0.0.1")
    parts = {"cert": ours.cert_chain_pems[0], "key": ours.private_key_pem}
    parts |= {"other_key": other.private_key_pem, "ca": authority.cert_pem}
    for name, pem in parts.items():
        pem.write_to_path(tmp_path / name)
    (tmp_path / "ca_and_key").write_bytes(
        authority.private_key_pem.bytes() + authority.cert_pem.bytes()
    )
    (tmp_path / "bundle").write_bytes(authority.cert_pem.bytes() * 50)
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"host": "0.0.0.0"}, "--plain-http"),
        ({"host": "head-node"}, "not an IP address"),
        ({"port": 70000}, "another --host or --port"),
        ({"tls_cert": "cert"}, "together"),
        ({"tls_cert": "cert", "tls_key": "other_key"}, "a pair"),
        ({"tls_cert": "absent", "tls_key": "key"}, "No such file"),
        ({"tls_cert": "cert", "tls_key": "key", "plain_http": True}, "waives TLS"),
        ({"tls_cert": "cert", "tls_key": "key", "advertise": "http://a"}, "https://"),
        ({"tls_ca": "key"}, "no certificate"),
        ({"tls_ca": "bundle"}, "over 8,000 bytes"),
        ({"advertise": "head-node:8750"}, "not a URL"),
        ({"advertise": "http://a:99999"}, "not a URL"),
        ({"advertise": "http://a, http://b"}, "not a URL"),
    ],
)
def test_bad_flags_are_refused_with_the_fix(files, flags, words):
    flags = {
        name: files / value if name.startswith("tls") else value for name, value in flags.items()
    }
    with pytest.raises(InputError, match=words):
        listen(ListenFlags(**flags))


def test_with_the_waiver_nodes_get_the_public_address_and_commands_the_near_one():
    listener, address = listen(ListenFlags("0.0.0.0", advertise="http://head:1/", plain_http=True))
    with listener:
        assert address.advertised == "http://head:1"
        assert address.nearby_url == f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_a_key_beside_the_authority_is_not_sent_to_nodes(files):
    listener, address = listen(ListenFlags(tls_ca=files / "ca_and_key"))
    listener.close()
    assert address.ca == (files / "ca").read_text()


def test_work_bursts_over_tls_with_a_private_authority(live, files, monkeypatch):
    live.env["BURSTLANE_SERVER_TOKEN"] = token = "a-token-of-my-own-choosing"
    (live.folder / "burstlane.yaml").write_text(
        str({"pools": {"home": home(gpus=0), "london": burst()}})
    )
    url = live.json("up", "--tls-cert", "cert", "--tls-key", "key", "--tls-ca", "ca")["url"]
    assert url.startswith("https://")
    live.submit("train", "sleep 600", gpus=1)
    until(lambda: live.client.workload("train")["state"] == "running")

    monkeypatch.setenv("BURSTLANE_HOME", str(files / "elsewhere"))
    with pytest.raises(BurstlaneError, match="BURSTLANE_CA_FILE"):
        Client(url, token).nodes()
    monkeypatch.setenv("BURSTLANE_CA_FILE", str(files / "ca"))
    assert len(Client(url, token).nodes()) == 1
    assert "burstlane down" in live.command("up", "--port", "1", expect=2).stderr


def test_a_certificate_of_its_own_making_keeps_its_authority(tmp_path):
    def make(url):
        return with_own_certificate(ListenFlags(advertise=url), tmp_path, ["https://10.1.2.3:1"])

    trusted = ssl.create_default_context(cadata=make("https://old").tls_ca.read_text())
    trusted.verify_flags |= ssl.VERIFY_X509_STRICT
    wish, serving = make("https://head:8750"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(wish.tls_cert, wish.tls_key)

    def shake_hands(name):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = trusted.wrap_bio(down, up, server_hostname=name), serving.wrap_bio(up, down, True)
        for end in ends:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
        ends[0].do_handshake()

    for name in ("head", "10.1.2.3", "127.0.0.1"):
        shake_hands(name)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands("old")
    assert wish.tls_key.stat().st_mode & 0o077 == 0
