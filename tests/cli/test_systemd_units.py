"""`export systemd` writes units that systemd accepts."""

import shutil
import subprocess

import pytest

from burstlane.cli.main import main


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path, monkeypatch):
    (folder := tmp_path / "100% ours").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("BURSTLANE_HOME", str(folder / "home"))
    (folder / "burstlane.yaml").write_text("bridge: {endpoint: gw.example.org}")
    assert main(["export", "systemd", "--", "--host", "10.0.0.3", "--tls-auto"]) == 0
    units = sorted((folder / "systemd").iterdir())
    assert [unit.name for unit in units] == ["burstlane-bridge.service", "burstlane.service"]
    config = f'"{tmp_path}/100%% ours/burstlane.yaml"'
    assert f"server --config {config} --host 10.0.0.3 --tls-auto\n" in units[1].read_text()
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
