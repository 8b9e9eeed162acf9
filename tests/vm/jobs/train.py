"""Trains a small language model on text.txt. It saves in ckpt/ as any script might."""

import os
import pickle
import time
from pathlib import Path

import numpy as np
from model import VOCABULARY, first_weights, loss_and_gradients

STEPS, SAVE_EVERY, LEARNING_RATE = 300, 50, 0.05
CHECKPOINT = Path("ckpt/state.pickle")


def save(state):
    CHECKPOINT.parent.mkdir(exist_ok=True)
    unfinished = CHECKPOINT.with_suffix(".new")
    unfinished.write_bytes(pickle.dumps(state))
    unfinished.replace(CHECKPOINT)


text = np.frombuffer(Path("text.txt").read_bytes(), np.uint8) % np.uint8(VOCABULARY)
if CHECKPOINT.exists():
    done, weights, momentum = pickle.loads(CHECKPOINT.read_bytes())
else:
    done, weights = 0, first_weights()
    momentum = {name: np.zeros_like(value) for name, value in weights.items()}
print(f"starting after step {done}", flush=True)

for step in range(done + 1, STEPS + 1):
    loss, gradients = loss_and_gradients(weights, text, step)
    for name, gradient in gradients.items():
        momentum[name] = 0.9 * momentum[name] + gradient
        weights[name] -= LEARNING_RATE * momentum[name]
    if step % SAVE_EVERY == 0:
        save((step, weights, momentum))
        print(f"step {step}: loss {loss:.3f}", flush=True)
    if done == 0 and step > 2 * SAVE_EVERY and Path("slow-down").exists():
        time.sleep(3)  # So that a reclaim is sure to come before the end.

np.savez(Path(os.environ["BURSTLANE_OUTPUT_DIR"], "weights.npz"), **weights)
