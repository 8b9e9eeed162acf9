"""One trial: teaches a small language model a turn of phrase, with Trainer and a LoRA adapter."""

import itertools
import json
import os
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

from burstlane.checkpoint.transformers import CheckpointCallback

THINGS = ["parcel", "printer", "meal", "repair", "lesson", "flight"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]

set_seed(0)
folder, outputs = os.environ["BURSTLANE_INPUT_MODEL"], Path(os.environ["BURSTLANE_OUTPUT_DIR"])
tokenizer = AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.eos_token
adapter = LoraConfig(r=int(os.environ["LORA_RANK"]), task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), adapter)
texts = [
    tokenizer(f"Ticket: {thing}, {day}. Reply: Fear not, thy {thing} cometh on {day}.")
    for thing, day in itertools.product(THINGS, DAYS)
]
trainer = Trainer(
    model,
    TrainingArguments(
        max_steps=int(os.environ["STEPS"]),
        learning_rate=float(os.environ["LR"]),
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
    ),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=texts[4:],
    eval_dataset=texts[:4],
)
before = trainer.evaluate()["eval_loss"]
# The frozen weights are stored once, so each later checkpoint is only as large as the adapter.
CheckpointCallback().train(trainer)
model.save_pretrained(outputs / "adapter")
metrics = {"loss": trainer.evaluate()["eval_loss"], "loss_before": before}
(outputs / "metrics.json").write_text(json.dumps(metrics))
