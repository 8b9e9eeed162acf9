"""Lightning with early stopping, which returns its best model: with the callback, or on its own."""

import json
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

# On its own Lightning does not restore the generators, so that variant draws no random numbers.
with_callback = sys.argv[1] == "callback"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.1 * with_callback), torch.nn.Linear(4, 1))

    def training_step(self, batch, index):
        time.sleep(0.1)
        print("train", self.current_epoch, index)
        return -self.net(batch).mean()

    def validation_step(self, batch, index):
        time.sleep(0.1)
        if not self.trainer.sanity_checking:
            print("validate", self.current_epoch, index)
        self.log("error", (self.net(batch) - 0.7).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.04)


lightning.seed_everything(0)
rows, model = torch.rand(10, 4), Model()
best = ModelCheckpoint(None if with_callback else "ckpt", monitor="error")
callbacks, resume_from = [best, EarlyStopping("error", patience=2)], None
if with_callback:
    from burstlane.checkpoint.lightning import CheckpointCallback

    callbacks.append(CheckpointCallback())
else:
    # Nor does it remember that it has stopped early.
    callbacks[1] = ModelCheckpoint("ckpt", filename="newest", enable_version_counter=False)
    resume_from = "ckpt/newest.ckpt" if Path("ckpt/newest.ckpt").exists() else None
trainer = lightning.Trainer(
    max_epochs=9 if with_callback else 5,
    accelerator="cpu",
    callbacks=callbacks,
    enable_progress_bar=False,
    enable_model_summary=False,
)
training = DataLoader(rows, 2, shuffle=with_callback)
trainer.fit(model, training, DataLoader(rows[:6], 2), ckpt_path=resume_from)
print("trained")
time.sleep(1)
chosen = torch.load(best.best_model_path)
torch.save(model.state_dict(), "model.pt")
torch.save(chosen["state_dict"], "best.pt")
result = {"steps": trainer.global_step, "best": chosen["epoch"]}
Path("result.json").write_text(json.dumps({**result, "error": best.best_model_score.item()}))
