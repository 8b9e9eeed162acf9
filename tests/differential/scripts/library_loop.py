"""A loop of its own with the library, which keeps its best weights and a log in files."""

import json
import time
from pathlib import Path

import numpy as np

from burstlane.checkpoint import Checkpointer

random = np.random.default_rng(0)
state = {"weights": np.zeros(1000), "random": random, "best": float("inf")}
with Checkpointer() as checkpoints, Path("results.jsonl").open("a") as log:
    found = checkpoints.restore(into=state)
    for step in range(found.step + 1 if found else 1, 41):
        time.sleep(0.1)
        state["weights"] += random.normal(0.1, 0.1, 1000)
        loss = float(np.abs(state["weights"] - 1.5).mean())
        print(json.dumps({"step": step, "loss": loss}), file=log, flush=True)
        if loss < state["best"]:
            state["best"] = loss
            np.save("best.npy", state["weights"])
        print("step", step)
        checkpoints.maybe_save(step, state)
np.save("last.npy", state["weights"])
