"""These tests read GPUs' names as drivers, clusters' labels and Slurm's types spell them."""

import pytest

from burstlane.model.gpus import memory_as_sold, named_gpus, parse_gpus


@pytest.mark.parametrize(
    ("name", "model", "memory_gb"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "PRO6000", 96),
        ("RTX PRO Server 6000", "PRO6000", 96),
        ("nvidia-rtx-pro-6000", "PRO6000", 96),
        ("AMD_Instinct_MI300X_OAM", "MI300X", 192),
        ("nvidia-h100-mega-80gb", "H100", 80),
        ("NVIDIA-A100-SXM4-80GB-SHARED", "A100", 80),
        ("NVIDIA B300 SXM6 AC", "B300", 268),
        ("NVIDIA GH200 480GB", "GH200", 96),
        ("NVIDIA GH200 144G HBM3e", "GH200", 144),
        ("nvidia_a100_3g.20gb", "A100MIG3G", 20),
        ("NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "H100MIG1G", 10),
        ("1g.5gb", "MIG1G", 5),
    ],
)
def test_a_name_gives_the_model_and_memory_on_sale(name, model, memory_gb):
    gpus = named_gpus(name, 2)
    assert (gpus.model, gpus.memory) == (model, memory_gb * 2**30)
    assert gpus.is_slice == ("g." in name)
    assert parse_gpus(str(gpus)) == gpus


@pytest.mark.parametrize(
    ("mebibytes", "sold_gb"), [(4864, 5), (11019, 11), (11441, 12), (22528, 22), (97871, 96)]
)
def test_reported_memory_is_never_taken_for_the_next_size_up(mebibytes, sold_gb):
    assert memory_as_sold(mebibytes) == sold_gb * 2**30
