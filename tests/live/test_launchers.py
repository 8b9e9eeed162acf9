"""These tests check that the real launchers understand a gang's variables."""

import pytest

from burstlane.control.act.gang_variables import gang_variables
from tests.support.checkpoints import require
from tests.support.policy import home

LIGHTNING = """
import os, torch, lightning
from burstlane.checkpoint.lightning import CheckpointCallback

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        print(f"rank {self.global_rank} of {self.trainer.world_size} trains")
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

lightning.Trainer(
    accelerator="cpu", devices=2, num_nodes=int(os.environ["NNODES"]), max_epochs=1, logger=False,
    enable_progress_bar=False, enable_checkpointing=False, callbacks=[CheckpointCallback()],
).fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
"""
PLACE = """
import os
print("rank {RANK} of {WORLD_SIZE} is local {LOCAL_RANK}".format(**os.environ))
"""
# As in the manual.
ACCELERATE = """accelerate launch --num_machines $NNODES --machine_rank $NODE_RANK \\
  --num_processes $((NNODES * PET_NPROC_PER_NODE)) --multi_gpu \\
  --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT train.py"""


def run_on_two_nodes(live, run, script):
    live.up(pools={"home": home(gpus="A100:2", nodes=2)})
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    live.submit("gang", run, {"train.py": script}, nodes=2, gpus=2, env=env)
    live.wait("gang")
    return live.log("gang")


@pytest.mark.torch
def test_lightning_starts_a_process_for_each_gpu_of_each_node(live):
    require("lightning")
    log = run_on_two_nodes(live, "python train.py", LIGHTNING)
    assert [log.count(f"rank {rank} of 4 trains") for rank in range(4)] == [1] * 4


@pytest.mark.torch
@pytest.mark.parametrize("run", ["torchrun train.py", ACCELERATE], ids=["torchrun", "accelerate"])
def test_a_launcher_starts_a_process_for_each_gpu_of_each_node(live, run):
    require("accelerate")
    log = run_on_two_nodes(live, run, PLACE)
    assert [log.count(f"rank {rank} of 4 is local {rank % 2}") for rank in range(4)] == [1] * 4


@pytest.mark.parametrize(
    ("nodes", "gpus", "local"), [(2, 1, 0), (2, 0, 0), (2, 8, None), (1, 1, None)]
)
def test_local_rank_is_set_only_where_a_gang_has_one_process_a_node(nodes, gpus, local):
    variables = gang_variables(nodes=nodes, rank=nodes - 1, gpus=gpus, bridged=False, provider=None)
    assert (variables["RANK"], variables["WORLD_SIZE"]) == (nodes - 1, nodes)
    assert variables.get("LOCAL_RANK") == local
