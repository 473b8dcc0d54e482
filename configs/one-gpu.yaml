# lorafleet serve --config configs/one-gpu.yaml
# One GPU of 40 GB or more.
model: Qwen/Qwen3-8B
device: cuda
max-loras: 16
max-lora-rank: 32
max-model-len: 16384
