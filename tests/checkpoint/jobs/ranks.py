"""Scenarios for several ranks. Each asserts inside its ranks; the test looks at what is stored."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimisers import it, and once is enough for all the forks.
import torch.distributed as dist
from launch import run
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from burstlane.checkpoint import Checkpointer, CheckpointError, writer
from burstlane.checkpoint.job.ranks import place_in_group
from burstlane.model.errors import InputError
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import StorageError

folder = Path(sys.argv[2])


def build(wrapper, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(300, 301), nn.Tanh(), nn.Linear(301, 1))
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 300)).sum().backward()
    state["optimizer"].step()


def gathered(state):
    tensors = [*state["model"].parameters()]
    tensors += [
        moment for moments in state["optimizer"].state.values() for moment in moments.values()
    ]
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def save_trained(wrapper):
    state = build(wrapper, 0)
    step(state)
    with Checkpointer(folder / "saved") as checkpoints:
        checkpoints.save(1, state)
    torch.save(gathered(state), folder / f"expected{dist.get_rank()}")
    step(state)
    torch.save(gathered(state), folder / f"next{dist.get_rank()}")


def restore_trained(wrapper, as_saved):
    state = build(wrapper, 1)
    with Checkpointer(folder / "saved") as checkpoints:
        checkpoints.restore(into=state)
    torch.testing.assert_close(gathered(state), torch.load(folder / "expected0"), rtol=0, atol=0)
    step(state)
    if as_saved:
        torch.testing.assert_close(gathered(state), torch.load(folder / "next0"), rtol=0, atol=0)


def resized(saved_as):
    yield run(save_trained, saved_as, ranks=2)
    for wrapper, ranks in [("ddp", 2), ("fsdp", 2), ("ddp", 3), ("fsdp", 3), ("plain", 1)]:
        yield run(restore_trained, wrapper, (wrapper, ranks) == (saved_as, 2), ranks=ranks)


def pytorch_state_dicts():
    def as_dicts(state):
        return list(get_state_dict(state["model"], state["optimizer"]))

    def save():
        state = build("fsdp", 0)
        step(state)
        with Checkpointer(folder / "saved") as checkpoints:
            checkpoints.save(1, as_dicts(state))
        torch.save(gathered(state), folder / f"expected{dist.get_rank()}")

    def restore():
        state = build("fsdp", 1)
        with Checkpointer(folder / "saved") as checkpoints:
            model, optimizer = checkpoints.restore(into=as_dicts(state)).state
        set_state_dict(*state.values(), model_state_dict=model, optim_state_dict=optimizer)
        torch.testing.assert_close(
            gathered(state), torch.load(folder / "expected0"), rtol=0, atol=0
        )

    yield run(save, ranks=3)
    yield run(restore, ranks=2)


def placements():
    writer.CHUNK_BYTES = 100  # So that blocks are cut out of the middle of chunks.
    whole = torch.arange(7 * 5 * 3).view(7, 5, 3).bfloat16()
    flat = [Shard(0), Shard(1), Shard(2), Replicate()]

    def save():
        mesh = init_device_mesh("cpu", (2, 2))
        layouts = [[first, second] for first in flat for second in flat]
        with Checkpointer(folder / "saved") as checkpoints:
            state = [distribute_tensor(whole + i, mesh, layout) for i, layout in enumerate(layouts)]
            checkpoints.save(1, [state, distribute_tensor(torch.tensor(3.0), mesh)])

    def restore():
        mesh = init_device_mesh("cpu", (3,))
        with Checkpointer(folder / "saved") as checkpoints:
            for placement in flat:
                live = [distribute_tensor(whole * 0, mesh, [placement]) for _ in range(16)]
                assert checkpoints.restore(into=[list(live), None]).state[1] == 3
                assert all(tensor.full_tensor().equal(whole + i) for i, tensor in enumerate(live))

    yield run(save, ranks=4)
    yield run(restore, ranks=3)


def per_rank_state():
    def save():
        torch.manual_seed(0)
        state = {"same": torch.randn(2**18), "own": torch.full((3,), dist.get_rank())}
        with Checkpointer(folder / "saved") as checkpoints:
            checkpoints.save(1, state)

    def restore():
        rank, ranks = place_in_group()
        with Checkpointer(folder / "saved") as checkpoints:
            assert checkpoints.restore().state["own"][0] == (rank if ranks == 2 else 0)

    yield run(save, ranks=2)
    yield run(restore, ranks=2)
    yield run(restore, ranks=3)


def notice_on_one_rank():
    def train():
        state = build("ddp", 0)
        with Checkpointer(folder / "saved", interval="none") as checkpoints:
            for number in range(1, 100):
                step(state)
                checkpoints.maybe_save(number, state)
                if (number, dist.get_rank()) == (17, 1):
                    time.sleep(
                        0.2
                    )  # Rank 0 is in step 18 by now, waiting for this one's gradients.
                    signal.raise_signal(signal.SIGTERM)
                    signal.alarm(10)

    yield run(train, ranks=2)


def trouble_on_one_rank():
    def refuse(*_):
        raise StorageError("The disk is full.")

    def train():
        rank = dist.get_rank()
        with Checkpointer(folder / "saved", interval="1h") as checkpoints:
            for number in (1, 2):
                checkpoints.save(number, torch.full((9,), 10 * number + rank))
            with pytest.raises(InputError, match="Nothing is pickled"):
                checkpoints.save(3, object() if rank else 1)
            with pytest.raises(InputError, match="different steps"):
                checkpoints.save(3 + rank, 1)
            sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
            with pytest.raises(InputError, match="2 of the 4 elements"):
                checkpoints.save(3, {rank: sharded})
            if rank:
                FolderStore.put_parts = refuse
            checkpoints.save(3, 1)
            with pytest.raises(CheckpointError, match="disk is full"):
                while True:
                    checkpoints.maybe_save(4, 1)

    def restore():
        with Checkpointer(folder / "saved") as checkpoints:
            assert checkpoints.restore().state[0] == 10 + dist.get_rank()

    def lose_a_rank():
        with Checkpointer(folder / "other") as checkpoints:
            checkpoints.restore()
            if dist.get_rank():
                os._exit(0)
            with pytest.raises(CheckpointError, match="Lost contact"):
                checkpoints.maybe_save(1, 1)

    yield run(train, ranks=2)
    (part,) = folder.glob("saved/data/*/2-1.json")
    part.unlink()
    yield run(restore, ranks=2)
    yield run(lose_a_rank, ranks=2)


(folder / "codes").write_text(json.dumps(list(globals()[sys.argv[1]](*sys.argv[3:]))))
