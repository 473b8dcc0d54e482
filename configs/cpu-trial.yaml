# lorafleet serve --config configs/cpu-trial.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
pipeline-parallel-size: 2
max-loras: 4
lora-modules:
  - pirate=examples/pirate
