"""Fits a curve with DistributedDataParallel, on every GPU of every node, and can resume."""

import json
import os
from pathlib import Path

import torch
from torch import distributed, nn

from burstlane.checkpoint import Checkpointer

STEPS = 300

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
if has_gpu:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if has_gpu else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
state = {"model": network, "optimizer": optimizer}


def loss_on(x, predict):
    return nn.functional.mse_loss(predict(x), torch.sin(3 * x))


with Checkpointer() as checkpoints:
    found = checkpoints.restore(into=state)
    for step in range((found.step if found else 0) + 1, STEPS + 1):
        # Each rank draws a batch of its own, and the same one if this step is run again.
        draw = torch.Generator().manual_seed(step * ranks + rank)
        loss_on((torch.rand(64, 1, generator=draw) * 2 - 1).to(device), model).backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.maybe_save(step, state)

loss = loss_on(torch.linspace(-1, 1, 200, device=device)[:, None], network).item()
print(f"rank {rank} of {ranks}: loss {loss:.5f}")
if rank == 0:
    outputs = Path(os.environ["BURSTLANE_OUTPUT_DIR"])
    torch.save(network.state_dict(), outputs / "model.pt")
    (outputs / "metrics.json").write_text(json.dumps({"loss": loss}))
distributed.destroy_process_group()
