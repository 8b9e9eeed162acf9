"""The cases for the Hugging Face Trainer's callback. An epoch has three steps of two batches."""

import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from disturbing import SCORES, Case, NoisyRows, main, moment, three_folds, whole_weights
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

from burstlane.checkpoint.job.ranks import place_in_group
from burstlane.checkpoint.trainers import epoch_data
from burstlane.checkpoint.transformers import CheckpointCallback

transformers.logging.set_verbosity_error()
warnings.simplefilter("ignore")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, 1))

    def forward(self, x, labels):
        return {"loss": (self.net(x) - 1).square().mean()}


class Scripted(Trainer):
    """Names each moment at which it may be disturbed, and evaluates to the given scores."""

    prefix, batch = "", 0

    def training_step(self, *arguments):
        moment(f"{self.prefix}train {self.state.global_step + 1}")
        self.batch = 0
        return super().training_step(*arguments)

    def prediction_step(self, *arguments, **options):
        number = sum("eval_loss" in line for line in self.state.log_history)
        moment(f"{self.prefix}val {number}.{self.batch}")
        self.batch += 1
        loss, *rest = super().prediction_step(*arguments, **options)
        return SCORES[number] + loss.tanh() / 10, *rest


def use_fsdp(trainer, version):
    """Accelerate ignores FSDP's settings on CPUs, although both of its versions run there."""
    state = trainer.accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, state_dict_type="FULL_STATE_DICT", sync_module_states=False
    )
    state.device = torch.device("cpu")  # With no index, as the parameters have it.
    trainer.is_fsdp_enabled = True


def train(every="steps", offset=0, prefix="", long=False, fsdp=None, **options):
    """Run one training with the callback, and return all that must not depend on interruptions."""
    if long:
        epoch_data.MAX_REPLAY_S = -1
    defaults = {"num_train_epochs": 8, "load_best_model_at_end": True, "save_strategy": every}
    arguments = TrainingArguments(
        "out",
        **{**defaults, **options},
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        eval_strategy=every,
        eval_steps=2,
        save_steps=2,
        logging_steps=4,
        save_total_limit=1,
        metric_for_best_model="loss",
        use_cpu=True,
        ddp_backend="gloo" if place_in_group()[1] > 1 else None,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Scripted(
        Model(),
        arguments,
        train_dataset=NoisyRows(12, offset),
        eval_dataset=NoisyRows(6),
        callbacks=[EarlyStoppingCallback(2)],
    )
    trainer.prefix = prefix
    trainer.remove_callback(transformers.PrinterCallback)
    if fsdp:
        use_fsdp(trainer, fsdp)
    output = CheckpointCallback().train(trainer)
    figures = ("step", "loss", "eval_loss", "grad_norm", "learning_rate", "train_loss")
    history = trainer.state.log_history
    return {
        "weights": whole_weights(trainer.model),
        "steps": output.global_step,
        "epoch": trainer.state.epoch,
        "loss": output.training_loss,
        "best": Path(trainer.state.best_model_checkpoint or "").name,
        "best score": trainer.state.best_metric,
        "history": [{key: line[key] for key in figures if key in line} for line in history],
        "next random number": torch.rand(1),
    }


folds = partial(three_folds, partial(train, num_train_epochs=1))


EVERYWHERE = [
    *("train 1", "train 2", "val 0.0", "train 3", "val 1.1", "train 5", "val 2.2", "train 8"),
    *("val 3.0", "kill ended"),
]
SOME = ["train 2", "val 1.0", "train 7"]
SHARDED = {"save_strategy": "no", "load_best_model_at_end": False}

main(
    {
        "everywhere": Case(train, EVERYWHERE),
        "every_epoch": Case(train, ["train 3", "val 1.0", "val 3.1"], {"every": "epoch"}),
        "files_lost": Case(train, ["train 5", "kill ended"], loses_files=True),
        "files_newer": Case(train, ["train 3", "kill train 6"]),
        "long_epochs": Case(train, SOME, {"long": True}),
        "workers": Case(train, ["train 2"], {"dataloader_num_workers": 1, "max_steps": 3}),
        "ends_in_an_epoch": Case(train, ["train 5", "kill ended"], {"max_steps": 5}),
        "folds": Case(folds, ["1: train 1", "kill after fold 1"]),
        "folds_skipped": Case(folds, ["1: train 1", "kill after fold 1"], {"skip_finished": True}),
        "more_epochs": Case(
            train, ["kill ended"], {"num_train_epochs": 1}, last={"num_train_epochs": 2, "job": 2}
        ),
        "first_release": Case(train, ["train 3"], stored="transformers"),
        "ddp": Case(train, ["train 1", "val 1.0"], ranks=2),
        "fsdp2": Case(train, ["train 1", "val 1.0"], {"fsdp": 2, **SHARDED}, 2),
        "fsdp": Case(train, ["train 1", "val 1.0"], {"fsdp": 1, **SHARDED}, 2),
        "fewer_ranks": Case(train, ["train 2"], {"num_train_epochs": 2}, 2, last={"ranks": 1}),
    }
)
