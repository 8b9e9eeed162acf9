"""The demo trains this small language model, which learns Python from the standard library.

It predicts the next byte from the eight before it. NumPy is all that it needs.
"""

import argparse
import hashlib
import json
import os
import sysconfig
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burstlane.checkpoint import Checkpointer

CONTEXT, EMBEDDING, HIDDEN, VOCABULARY, BATCH = 8, 16, 96, 128, 64
SOURCES = ("argparse.py", "dataclasses.py", "statistics.py", "textwrap.py", "typing.py")

Weights = dict[str, NDArray[Any]]


def read_text() -> NDArray[np.uint8]:
    library = Path(sysconfig.get_path("stdlib"))
    text = b"".join((library / name).read_bytes() for name in SOURCES)
    return np.frombuffer(text, np.uint8) % np.uint8(VOCABULARY)


def first_weights() -> Weights:
    draw = np.random.default_rng(0)
    return {
        "embed": draw.normal(0, 1, (VOCABULARY, EMBEDDING)),
        "hidden": draw.normal(0, 0.09, (CONTEXT * EMBEDDING, HIDDEN)),
        "out": draw.normal(0, 0.01, (HIDDEN, VOCABULARY)),
    }


def loss_and_gradients(
    weights: Weights, text: NDArray[np.uint8], step: int
) -> tuple[float, Weights]:
    """Return the loss on the batch of this step, and its gradient for each weight."""
    # Each step has its own seed, so the batches do not depend on where a run was resumed.
    starts = np.random.default_rng(step).integers(0, len(text) - CONTEXT, BATCH)
    seen, following = text[starts[:, None] + np.arange(CONTEXT)], text[starts + CONTEXT]
    inputs = weights["embed"][seen].reshape(BATCH, -1)
    hidden = np.tanh(inputs @ weights["hidden"])
    logits = hidden @ weights["out"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    loss = -float(np.log(odds[np.arange(BATCH), following]).mean())

    odds[np.arange(BATCH), following] -= 1
    at_logits = odds / BATCH
    at_hidden = at_logits @ weights["out"].T * (1 - hidden**2)
    at_embed = np.zeros_like(weights["embed"])
    np.add.at(at_embed, seen, (at_hidden @ weights["hidden"].T).reshape(BATCH, CONTEXT, -1))
    return loss, {"embed": at_embed, "hidden": inputs.T @ at_hidden, "out": hidden.T @ at_logits}


def main() -> None:
    """Train from the last checkpoint, if there is one, and write the result as an output."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=0, help="go no faster, to be watchable")
    parser.add_argument("--lr", type=float, default=0.05)
    args = parser.parse_args()

    text, weights = read_text(), first_weights()
    momentum = {name: np.zeros_like(value) for name, value in weights.items()}
    state = {"weights": weights, "momentum": momentum}
    with Checkpointer(total_steps=args.steps) as checkpoints:
        found = checkpoints.restore(into=state)
        resumed, began = found.step if found else 0, time.monotonic()
        for step in range(resumed + 1, args.steps + 1):
            loss, gradients = loss_and_gradients(weights, text, step)
            for name, gradient in gradients.items():
                momentum[name] *= 0.9
                momentum[name] += gradient
                weights[name] -= args.lr * momentum[name]
            if step % 100 == 0:
                print(f"step {step}: loss {loss:.3f}")
            checkpoints.maybe_save(step, state)
            time.sleep(
                max(began + (step - resumed) * args.seconds / args.steps - time.monotonic(), 0)
            )

    # Seeds past the last step give batches that it has not trained on.
    fresh = range(args.steps + 1, args.steps + 21)
    result = {
        "weights_sha256": hashlib.sha256(
            b"".join(array.tobytes() for array in weights.values())
        ).hexdigest(),
        "first_loss": np.mean(
            [loss_and_gradients(first_weights(), text, seed)[0] for seed in fresh]
        ),
        "loss": np.mean([loss_and_gradients(weights, text, seed)[0] for seed in fresh]),
        "resumed_from": resumed,
        "lr": args.lr,
    }
    Path(os.environ["BURSTLANE_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
