"""Fine-tunes a small encoder to tell praise from complaints, and survives losing its node."""

import os
import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from burstlane.checkpoint import Checkpointer

THINGS = ["parcel", "printer", "meal", "repair", "lesson", "flight"]
VERDICTS = [["late", "broken", "awful", "a waste"], ["quick", "superb", "lovely", "a bargain"]]

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
model = AutoModelForSequenceClassification.from_pretrained(os.environ["MODEL"], num_labels=2)
model.to(device).train()
# Only the top is trained. The frozen weights are stored once, however many checkpoints there are.
for part in (model.base_model.embeddings, *model.base_model.encoder.layer[:-1]):
    part.requires_grad_(False)
optimizer = torch.optim.AdamW(
    [weight for weight in model.parameters() if weight.requires_grad], lr=5e-4
)
state = {"model": model, "optimizer": optimizer}


def batch(step):
    draw = random.Random(step)
    labels = [draw.randrange(2) for _ in range(8)]
    texts = [f"The {draw.choice(THINGS)} was {draw.choice(VERDICTS[label])}." for label in labels]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    return {**inputs, "labels": torch.tensor(labels, device=device)}


with Checkpointer() as checkpoints:
    found = checkpoints.restore(into=state)
    done = found.step if found else 0
    print(f"starting after step {done}", flush=True)
    for step in range(done + 1, int(os.environ["STEPS"]) + 1):
        loss = model(**batch(step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
        checkpoints.maybe_save(step, state)

model.save_pretrained(os.environ["BURSTLANE_OUTPUT_DIR"])
