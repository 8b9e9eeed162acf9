"""Trains once undisturbed and once under SIGKILL at 20 seeded moments, and prints what happened."""

import hashlib
import json
import os
import random
import signal
import sys
from itertools import count
from pathlib import Path

import torch
import torch._dynamo  # Optimisers import it, and once is enough for all the forks.
from launch import run

from burstlane.checkpoint import Checkpointer, ResumableLoader
from burstlane.checkpoint.job.ranks import place_in_group
from burstlane.storage.backends.folder import FolderStore

KILLS = 20
TEXT = (Path(__file__).parents[3] / "LICENSE").read_text()
kind, folder = sys.argv[1], Path(sys.argv[2])

if kind == "distilgpt2":
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer, GPT2LMHeadModel

    STEPS, RANKS = 10, 1
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    pretrained = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    tokens = AutoTokenizer.from_pretrained(pretrained)(TEXT[:2000]).input_ids
else:
    STEPS, RANKS = 24, 2
    tokens = list(TEXT.encode())
samples = torch.tensor(tokens[: 8 * 14]).view(-1, 8)


def build():
    if kind == "distilgpt2":
        model = GPT2LMHeadModel.from_pretrained(pretrained).train().requires_grad_(False)
        model.transformer.h[-2:].requires_grad_(True)
        return model, lambda batch: model(batch, labels=batch).loss
    nn = torch.nn
    layers = nn.Embedding(256, 32), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(32, 256)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    return model, lambda batch: nn.functional.cross_entropy(model(batch).mT, batch.roll(-1, 1))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_write(fatal):
    """At the `fatal`th object from now, or at the latest on the way to the commit."""
    writes, put_parts, create = count(), FolderStore.put_parts, FolderStore.create
    FolderStore.put_parts = lambda *args: die() if next(writes) == fatal else put_parts(*args)
    FolderStore.create = lambda *args: die() if b'"step"' in args[2] else create(*args)


def attempt(name, moment):
    rank = place_in_group()[0]
    phase, fatal_step, victim, fatal_write = moment or (None,) * 4
    torch.manual_seed(rank)
    model, loss_of = build()
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    loader = ResumableLoader(samples, 2)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    with Checkpointer(folder / name, keep=2) as checkpoints:
        found = checkpoints.restore(into=state)
        step = found.step if found else 0
        if rank == 0:
            print(json.dumps({"run": name, "resumed": step}), flush=True)

        def fatal(here):
            return (phase, victim) == (here, rank) and step + 1 >= fatal_step

        while step < STEPS:
            for batch in loader:
                optimizer.zero_grad()
                loss_of(batch).backward()
                if fatal("backward"):
                    die()
                optimizer.step()
                scheduler.step()
                if fatal("saving"):
                    checkpoints.wait()
                    die_at_write(fatal_write if rank == 0 else 0)
                if name == "killed":
                    checkpoints.save(step + 1, state)
                if fatal("saving"):
                    checkpoints.wait()
                if fatal("copied"):
                    die()
                if (step := step + 1) == STEPS:
                    break
    digest = hashlib.sha256()
    moments = [moment for state in optimizer.state.values() for moment in state.values()]
    for tensor in [*model.state_dict().values(), *moments]:
        digest.update(tensor.contiguous().numpy())
    print(json.dumps({"run": name, "rank": rank, "digest": digest.hexdigest()}), flush=True)


seeded = random.Random(5)
fatal_steps = sorted(seeded.randint(1, STEPS - 1) for _ in range(KILLS))
assert run(attempt, "undisturbed", None, ranks=RANKS) == [0] * RANKS
for fatal_step in fatal_steps:
    phase = seeded.choice(["backward", "copied", "saving", "saving"])
    moment = (phase, fatal_step, seeded.randrange(RANKS), seeded.randrange(16))
    codes = run(attempt, "killed", moment, ranks=RANKS)
    print(json.dumps({"phase": phase, "codes": codes}), flush=True)
assert run(attempt, "killed", None, ranks=RANKS) == [0] * RANKS
