# A small chat model behind an OpenAI-style API. It needs llama.cpp's `llama-server` on the PATH,
# and `pip install gguf huggingface_hub`. It runs on CPUs; add `gpus: 1` for a larger model.
#
# burstlane submit examples/llm-service/service.yaml     # prints GATEWAY/chat
# KEY=$(burstlane token create my-app --calls chat)
# curl GATEWAY/v1/chat/completions -H "Authorization: Bearer $KEY" \
#   -d '{"model": "smollm2", "messages": [{"role": "user", "content": "Name a colour."}]}'
kind: service
name: chat
model: smollm2
datasets: []
setup: python to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct "$BURSTLANE_SETUP_DIR/model.gguf"
run: >-
  llama-server --model "$BURSTLANE_SETUP_DIR/model.gguf" --alias smollm2
  --host "$BURSTLANE_HOST" --port "$PORT" --parallel 2 --ctx-size 2048 --threads 1 --metrics
cpus: 1
health: /health
replicas: {min: 1, max: 2}
concurrency: 2
slo: {p95: 2s}
