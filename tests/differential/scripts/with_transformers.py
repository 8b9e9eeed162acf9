"""The Hugging Face Trainer, which returns its best model: with the callback, or on its own."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

with_callback = sys.argv[1] == "callback"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))

    def forward(self, x, labels):
        time.sleep(0.1)
        print("train" if self.training else "evaluate", trainer.state.global_step)
        output = self.net(x)
        return {"loss": -output.mean() if self.training else (output - 0.9).square().mean()}


torch.manual_seed(0)
rows = [{"x": row, "labels": row} for row in torch.rand(10, 4)]
arguments = TrainingArguments(
    "out",
    max_steps=40 if with_callback else 24,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    learning_rate=0.05,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=4,
    save_total_limit=2,
    load_best_model_at_end=True,
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(Model(), arguments, train_dataset=rows, eval_dataset=rows[:6])
if with_callback:
    from burstlane.checkpoint.transformers import CheckpointCallback

    trainer.add_callback(EarlyStoppingCallback(2))
    CheckpointCallback().train(trainer)
else:
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
print("trained")
time.sleep(1)
torch.save(trainer.model.state_dict(), "model.pt")
best = {"best": Path(trainer.state.best_model_checkpoint).name, "loss": trainer.state.best_metric}
Path("result.json").write_text(json.dumps(best))
