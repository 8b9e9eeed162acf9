"""Fits a line with DDP. Each rank sees one of its two points, so neither could find it alone."""

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
rank = distributed.get_rank()
line = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
x = torch.tensor([[2.0 * rank - 1]])
for _ in range(20):
    line.zero_grad()
    (line(x) - (3 * x + 2)).square().mean().backward()
    with torch.no_grad():
        for parameter in line.parameters():
            parameter -= 0.25 * parameter.grad
slope, intercept = (parameter.item() for parameter in line.parameters())
print(f"rank {rank} of {distributed.get_world_size()}: y = {slope:.2f}x + {intercept:.2f}")
distributed.destroy_process_group()
