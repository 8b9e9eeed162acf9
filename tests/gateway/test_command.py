"""`burstlane gateway` as a process."""

import fcntl
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import trustme

from burstlane.cli.main import main
from burstlane.gateway import embedded
from burstlane.model.app_folder import AppFolder
from tests.support.gateways import PATIENCE_S, reply_on, until


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host=0.0.0.0"], "--tls-cert"),
        (["--country=Narnia"], "ISO 3166"),
        (["--grace=soon"], "not a duration"),
        (["--domain=a b"], "not a domain"),
        (["--pool=a b"], "not a pool"),
        (["--port=70000"], "another --host or --port"),
        (["--tls-cert=none.pem", "--tls-key=none.pem"], "in PEM"),
    ],
)
def test_bad_flags_are_explained(flags, words, capsys):
    assert main(["gateway", *flags]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_it_speaks_tls_with_no_server_and_leaves_on_sigterm(tmp_path):
    authority, pem, trust = trustme.CA(), tmp_path / "both.pem", ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    flags = ["--port=0", "--json", f"--tls-cert={pem}", f"--tls-key={pem}"]
    command = [sys.executable, "-m", "burstlane", "gateway", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = urlsplit(json.loads(b"".join(iter(process.stdout.readline, b"\n")))["url"])
            client = http.client.HTTPSConnection(url.hostname, url.port, context=trust)
            client.request("POST", "/chat/", bytes(1_000_000))
            assert (url.scheme, reply_on(client).json["error"]["code"]) == ("https", "no-routes")
        finally:
            process.terminate()
        assert process.wait(PATIENCE_S) == 0


@pytest.mark.slow
def test_the_embedded_one_keeps_its_url_and_goes_with_its_home(own_home):
    home = AppFolder(str(own_home))
    try:
        url = embedded.ensure(home)
        first = embedded._address(home)["pid"]
        assert (embedded.ensure(home), embedded._address(home)["pid"]) == (url, first)
        os.kill(first, signal.SIGKILL)
        until(lambda: embedded.url(home) is None)
        assert embedded.ensure(home) == url
        # The first release recorded no version.
        before = embedded._address(home)
        embedded._record(home, {key: before[key] for key in before if key != "version"})
        assert embedded.ensure(home) == url and embedded._address(home)["pid"] != before["pid"]
        embedded.stop(home)
        assert embedded.url(home) is None

        embedded.ensure(home)
        with (embedded.folder(home) / "lock").open() as lock:
            shutil.rmtree(own_home)
            fcntl.flock(lock, fcntl.LOCK_EX)  # Returns when it has gone.
        assert not own_home.exists()
    finally:
        embedded.stop(home)
