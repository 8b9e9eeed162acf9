"""These tests run GPU detection, against a script that answers as nvidia-smi does."""

import pytest

from burstlane.clouds.catalog.types import known_types
from burstlane.engines.local import LocalEngine
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError

CARDS = """\
0, GPU-aaaa1111, 81920, NVIDIA A100-SXM4-80GB
1, GPU-bbbb2222, 24564, NVIDIA GeForce RTX 4090
2, GPU-cccc3333, 81920, NVIDIA A100-SXM4-80GB
3, GPU-dddd4444, [N/A], NVIDIA H100 80GB HBM3
"""


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def find(reply=CARDS, code=0, others=None, modes="0, [N/A]", **pool):
        answer = f"case $1 in *mig.mode*) echo '{modes}' ;; *) echo '{reply}' ;; esac"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\nexit {code}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        pools = {"home": {"engine": "local", "cpus": 16} | pool} | (others or {})
        engine = LocalEngine("home", Config.model_validate({"pools": pools}), tmp_path, "0")
        found = engine.survey(()).nodes
        return [
            (node.shape.gpu_model, node.shape.gpu_memory >> 30, node.devices, node.shape.millicpus)
            for node in found
        ]

    return find


def test_each_kind_of_gpu_gets_its_share_of_the_machine(nodes):
    assert nodes() == [
        ("A100", 80, (0, 2), 8000),
        ("4090", 24, (1,), 4000),
        ("H100", 80, (3,), 4000),
    ]


def test_only_visible_gpus_are_used(nodes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-aaaa")
    assert nodes() == [("A100", 80, (0, 2), 16000)]


def test_without_a_driver_the_machine_has_cpus_alone(nodes):
    assert nodes("NVIDIA-SMI has failed", code=9) == [(None, 0, (), 16000)]


def test_declared_nodes_never_share_a_device(nodes):
    assert [node[2] for node in nodes(gpus="V100:2", nodes=2)] == [(0, 1), (2, 3)]


def test_two_pools_cannot_both_take_every_gpu(nodes):
    with pytest.raises(InputError, match="Declare its `gpus`"):
        nodes(others={"twin": {"engine": "local"}})


@pytest.mark.parametrize(
    ("reported", "cloud", "instance_type"),
    [
        ("15360, Tesla T4", "aws", "g4dn.xlarge"),
        ("32510, Tesla V100-SXM2-32GB", "aws", "p3dn.24xlarge"),
        ("23028, NVIDIA A10G", "aws", "g5.xlarge"),
        ("23034, NVIDIA L4", "gcp", "g2-standard-4"),
        ("46068, NVIDIA L40S", "aws", "g6e.xlarge"),
        ("24512, NVIDIA A10-24Q", "azure", "Standard_NV36ads_A10_v5"),
        ("40536, NVIDIA A100-SXM4-40GB", "gcp", "a2-highgpu-1g"),
        ("81559, NVIDIA H100 80GB HBM3", "aws", "p5.48xlarge"),
        ("95830, NVIDIA H100 NVL", "azure", "Standard_NC40ads_H100_v5"),
        ("143771, NVIDIA H200", "aws", "p5en.48xlarge"),
        ("183359, NVIDIA B200", "aws", "p6-b200.48xlarge"),
        ("97887, NVIDIA RTX PRO 6000 Blackwell Server Edition", "gcp", "g4-standard-48"),
    ],
)
def test_an_owned_gpu_counts_as_the_same_gpu_on_sale(nodes, reported, cloud, instance_type):
    ((model, memory_gb, _, _),) = nodes(f"0, GPU-aaaa1111, {reported}")
    on_sale = known_types(cloud)[instance_type].gpus
    assert (model, memory_gb) == (on_sale.model, on_sale.memory_gb)


def test_a_gpu_in_mig_mode_is_not_handed_out_as_a_whole_one(nodes, caplog):
    found = nodes(modes="0, Enabled\n1, [N/A]\n2, Disabled\n3, Enabled")
    assert [node[:3] for node in found] == [("4090", 24, (1,)), ("A100", 80, (2,))]
    assert "only one slice of each: 0, 3" in caplog.text
