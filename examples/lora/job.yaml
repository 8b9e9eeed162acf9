name: lora
stage: fine-tune
gpus: 1
inputs:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
requirements: [accelerate, peft, torch, transformers]
trials:
  - {LORA_RANK: 4, LR: 1e-3}
  - {LORA_RANK: 16, LR: 3e-3}
env: {STEPS: 30}
checkpoint: auto
duration: 10m
run: python train.py
