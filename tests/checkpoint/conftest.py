"""This fixture provides PyTorch to the tests that need it."""

import pytest

from tests.support.checkpoints import require


@pytest.fixture
def torch():
    require("torch")
    import torch

    torch.set_num_threads(1)
    return torch
