"""The cases for Lightning's callback. An epoch has three steps of two batches each."""

import logging
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import torch
import torchmetrics
from disturbing import SCORES, Case, NoisyRows, main, moment, three_folds, whole_weights
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

from burstlane.checkpoint import ResumableLoader
from burstlane.checkpoint.job.ranks import place_in_group
from burstlane.checkpoint.lightning import CheckpointCallback
from burstlane.checkpoint.trainers import epoch_data

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


class Model(lightning.LightningModule):
    """Keeps state in every place that resuming can get wrong: hooks, metrics and schedulers."""

    def __init__(self, noise=nn.Dropout, prefix=""):
        super().__init__()
        self.save_hyperparameters(ignore="prefix")
        self.prefix = prefix
        self.net = nn.Sequential(nn.Linear(4, 5), noise(), nn.Linear(5, 1))
        self.mean = torchmetrics.MeanMetric()
        self.register_buffer("hooks_run", torch.zeros(3))

    def on_train_epoch_start(self):
        self.hooks_run[0] += 1
        self.loss_weight = 1 + self.current_epoch  # No checkpoint holds this.

    def training_step(self, batch, index):
        moment(f"{self.prefix}train {self.current_epoch}.{index}")
        loss = self.loss_weight * (self.net(batch["x"]) - 1).square().mean()
        self.log("loss", loss, on_epoch=True, on_step=False)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            moment(f"{self.prefix}val {self.current_epoch}.{index}")
            self.hooks_run[1] += 1
        self.log("score", SCORES[self.current_epoch] + self.net(batch["x"]).mean().tanh() / 10)

    def on_train_epoch_end(self):
        moment(f"{self.prefix}end {self.current_epoch}")
        metrics = self.trainer.callback_metrics
        self.hooks_run[2] += metrics["loss"] + metrics["mean"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "score"}, steps]


class Plain(Model):
    """Needs nothing that Lightning's own checkpoints lack."""

    loss_weight = 1
    on_train_epoch_start = on_train_epoch_end = lambda self: None


class Averaging(Model):
    """Validates with other weights, as weight averaging does."""

    def on_validation_start(self):
        self.net[0].weight.data.neg_()

    on_validation_end = on_validation_start


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class CpuFsdp(FSDPStrategy):
    """Lightning's own class insists on a GPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)


def fit(model=Model, loader=DataLoader, offset=0, workers=0, prefix="", long=False, **options):
    """Run one fit with the callback, and return all that must not depend on interruptions."""
    if long:
        epoch_data.MAX_REPLAY_S = -1
    ranks, module = place_in_group()[1], model(prefix=prefix)
    if isinstance(options.get("strategy"), type):
        sizes = {"data_parallel_size": ranks, "tensor_parallel_size": 1}
        settings = sizes if model is Sharded else {"state_dict_type": "sharded"}
        options["strategy"] = options["strategy"](**settings)
    best = ModelCheckpoint(monitor="score", filename="{epoch}")
    trainer = lightning.Trainer(
        **{"max_epochs": 8, "accumulate_grad_batches": 2, **options},
        accelerator="cpu",
        devices=ranks,
        callbacks=[CheckpointCallback(), best, EarlyStopping("score", patience=2)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = loader(NoisyRows(12, offset), 2, shuffle=True, num_workers=workers)
    trainer.fit(module, rows, DataLoader(NoisyRows(6), 2))
    path = Path(best.best_model_path)
    return {
        "weights": whole_weights(trainer.strategy.model),
        "steps": trainer.global_step,
        "best": path.name.removesuffix(".ckpt").partition("-v")[0],
        "best score": best.best_model_score,
        "best weights": torch.load(path, weights_only=False)["state_dict"]
        if path.is_file()
        else {},
        "next random number": torch.rand(1),
    }


def tune_fit_test_and_fit_again():
    module, rows = Model(), DataLoader(NoisyRows(12), 2, shuffle=True)
    module.lr = 0.01
    module.hparams.clear()  # The tuner reloads a checkpoint of its own, with no classes in it.
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=[CheckpointCallback()],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with mock.patch(f"{__name__}.moment"):
        Tuner(trainer).lr_find(module, rows, rows, num_training=3, update_attr=False)
    for trainer.fit_loop.max_epochs in (1, 3):
        trainer.fit(module, rows, rows)
        with mock.patch(f"{__name__}.moment"):
            trainer.validate(module, rows, verbose=False)
    return {"weights": module.state_dict(), "steps": trainer.global_step}


folds = partial(three_folds, partial(fit, max_epochs=1))


EVERYWHERE = [
    *("train 0.0", "train 0.5", "val 0.0", "end 0", "train 1.2", "val 1.1", "end 1"),
    *("val 2.2", "train 3.3", "val 3.0", "end 3", "kill ended"),
]
SOME = ["train 0.2", "val 1.0", "train 2.0"]

main(
    {
        "everywhere": Case(fit, EVERYWHERE),
        "files_lost": Case(fit, ["train 2.2", "kill ended"], loses_files=True),
        "files_newer": Case(fit, ["train 1.0", "kill train 2.0"]),
        "long_epochs": Case(fit, SOME, {"long": True}),
        "workers": Case(fit, ["train 1.2"], {"workers": 1, "max_epochs": 2}),
        "resumable_loader": Case(fit, SOME, {"loader": ResumableLoader, "max_steps": 8}),
        "validation_in_a_step": Case(fit, ["val 1.0"], {"val_check_interval": 3}),
        "averaging": Case(fit, ["val 0.0", "val 1.0"], {"model": Averaging}),
        "folds": Case(folds, ["1: train 0.2", "kill after fold 1"]),
        "folds_skipped": Case(
            folds, ["1: train 0.2", "kill after fold 1"], {"skip_finished": True}
        ),
        "more_epochs": Case(
            fit, ["kill ended"], {"max_epochs": 1}, last={"max_epochs": 2, "job": 2}
        ),
        "same_trainer": Case(tune_fit_test_and_fit_again, ["train 0.2", "train 1.3", "kill ended"]),
        "first_release": Case(
            fit, ["train 1.3"], {"loader": ResumableLoader, "model": Plain}, stored="lightning"
        ),
        "more_shards": Case(fit, ["train 0.2"], {"strategy": CpuFsdp}, 2, last={"ranks": 3}),
        "ddp": Case(fit, ["train 0.1", "val 1.0"], ranks=2),
        "fsdp2": Case(
            fit, ["train 0.1", "val 1.0"], {"model": Sharded, "strategy": ModelParallelStrategy}, 2
        ),
        "fsdp": Case(fit, ["train 0.1", "val 1.0"], {"strategy": CpuFsdp}, 2),
        "fewer_ranks": Case(fit, ["train 1.1"], {"strategy": "auto"}, 2, last={"ranks": 1}),
    }
)
