"""The supervisor for a node that can't run the server's own Python."""

import json
import platform
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from burstlane.bridge import kit, script
from burstlane.model.errors import InputError

SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.mark.parametrize(
    ("system", "libc", "machine", "runs"),
    [
        ("Linux", "glibc", "x86_64", True),
        ("Linux", "glibc", "aarch64", False),
        ("Linux", "", "x86_64", False),
        ("Darwin", "", "x86_64", False),
    ],
)
def test_only_a_server_on_the_same_kind_of_linux_sends_its_own_python(
    monkeypatch, system, libc, machine, runs
):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert kit.runs_our_python("x86_64") is runs


@pytest.mark.parametrize("python", ["", "3.9", "3.10"])
def test_an_image_with_too_old_a_python_is_refused_with_the_fix(tmp_path, python):
    with pytest.raises(InputError, match=r"3\.11 or newer.*Ubuntu 24\.04"):
        kit.kit_archive(tmp_path, "x86_64", python)


@pytest.mark.slow
def test_the_boot_script_packs_a_working_supervisor_from_the_kit(tmp_path):
    said = subprocess.run([SYSTEM_PYTHON, "-V"], capture_output=True, text=True).stdout
    python = re.search(r"3\.\d+", said)[0]
    archive = kit.kit_archive(tmp_path / "cache", platform.machine(), python)
    with tarfile.open(archive) as packed:
        assert not [name for name in packed.getnames() if "pydantic" in name]

    source = Path(script.__file__).with_name("node.sh").read_text()
    fetch = re.search(r"^fetch_supervisor\(\) \{.*?^\}", source, re.MULTILINE | re.DOTALL)[0]
    ask = f'ask() {{ echo "$1" >"$HERE/asked" && cp {archive} "$HERE/supervisor.tgz"; }}'
    node = tmp_path / "node"
    node.mkdir()
    environment = {"PATH": "/usr/bin:/bin", "HERE": str(node)}
    subprocess.run(["sh", "-c", f"{ask}\n{fetch}\nfetch_supervisor"], env=environment, check=True)

    assert (node / "asked").read_text() == (
        f"supervisor?machine={platform.machine()}&python={python}\n"
    )
    pack = node / "supervisor"
    check = "import burstlane.direct.node.booting, burstlane.direct.node.member, obstore, json; "
    check += "print(json.dumps([burstlane.__file__, json.__file__]))"
    words = [pack / "lib/loader", "--library-path", pack / "lib", pack / "python", "-c", check]
    found = json.loads(subprocess.run(words, env={}, capture_output=True, check=True).stdout)
    assert all(file.startswith(str(pack)) for file in found)
    assert (pack / "uv").exists()
    assert {"libnss_files.so.2", "libnss_dns.so.2"} <= {file.name for file in pack.glob("lib/*")}
