"""These tests cover the first config that `burstlane init` writes."""

import json

import pytest

from burstlane.cli.main import main
from burstlane.operations.config_file import read_config


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("SLURM_CONF", raising=False)
    monkeypatch.setattr("burstlane.cli.commands.admin.init._SLURM_FILES", ())


def test_a_kubeconfig_is_offered_and_used_only_when_asked(tmp_path, capsys):
    context = "prod\nteams: #1"
    (tmp_path / "kubeconfig").write_text(json.dumps({"current-context": context}))
    assert main(["init"]) == 0
    assert "--engine kubernetes" in capsys.readouterr().out
    assert read_config(tmp_path / "burstlane.yaml").pools.keys() == {"home", "rehearsal"}
    assert "#   engine: kubernetes" in (tmp_path / "burstlane.yaml").read_text()
    assert main(["init", "cluster.yaml", "--engine", "kubernetes"]) == 0
    config = read_config(tmp_path / "cluster.yaml")
    assert (config.mode, config.pools["home"].kubernetes.context) == ("observe", context)


@pytest.mark.parametrize(("engine", "fix"), [("slurm", "SLURM_CONF"), ("kubernetes", "KUBECONFIG")])
def test_an_engine_that_is_not_here(tmp_path, capsys, engine, fix):
    (tmp_path / "kubeconfig").write_text("- not a kubeconfig")
    assert main(["init", "--engine", engine]) == 2
    assert fix in capsys.readouterr().err and not (tmp_path / "burstlane.yaml").exists()


@pytest.mark.slurm
def test_it_finds_a_real_slurms_gpu_partitions_and_accounts(
    tmp_path, monkeypatch, slurm_cluster, slurm_lab
):
    monkeypatch.setenv("SLURM_CONF", str(slurm_lab.conf))
    assert main(["init", "--engine", "slurm"]) == 0
    config = read_config(tmp_path / "burstlane.yaml")
    assert "gpu" in config.pools["home"].slurm.partitions
    assert list(config.teams) == ["general", "nlp-lab", "vision"]
