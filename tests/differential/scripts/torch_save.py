"""Plain PyTorch, which saves over its last checkpoint."""

import time
from pathlib import Path

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Dropout(), torch.nn.Linear(512, 512))
last, first, best = Path("checkpoints/last.pt"), 0, float("inf")
last.parent.mkdir(exist_ok=True)
if last.exists():
    saved = torch.load(last)
    model.load_state_dict(saved["model"])
    torch.set_rng_state(saved["rng"])
    first, best = saved["step"], saved["best"]
for step in range(first, 40):
    time.sleep(0.1)
    model.zero_grad()
    loss = (model(torch.randn(4, 8)) - 1).square().mean()
    loss.backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    if step % 4 == 3:
        if loss.item() < best:
            best = loss.item()
            torch.save(model.state_dict(), "best.pt")
        saved = {"model": model.state_dict(), "rng": torch.get_rng_state()}
        torch.save({**saved, "step": step + 1, "best": best}, last)
    print("step", step)
torch.save(model.state_dict(), "model.pt")
