"""DeepSpeed's ZeRO with its own checkpoints, as the manual shows."""

import logging
import os
import time

import deepspeed
import torch

# Or it would spend a minute compiling a faster way for CPUs to talk.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # It logs among the lines of progress.
os.environ.setdefault("LOCAL_RANK", "0")

torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
)
engine.load_checkpoint("ckpt")
for step in range(engine.global_steps, 40):
    time.sleep(0.1)
    engine.backward(engine(torch.arange(8.0)[None] + step + engine.global_rank).square().mean())
    engine.step()
    if step % 5 == 4:
        engine.save_checkpoint("ckpt")
    if engine.global_rank == 0:
        print("step", step)
if engine.global_rank == 0:
    torch.save(model.state_dict(), "model.pt")
