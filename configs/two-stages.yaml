# lorafleet serve --config configs/two-stages.yaml
# Two to four pipelines of two stages, each stage on an 80 GB GPU of a Ray cluster that you run.
# Set LORAFLEET_REDIS_URL, LORAFLEET_ADMIN_KEY and LORAFLEET_METRICS_KEY, so that no file holds them.
model: Qwen/Qwen3-32B
device: cuda
ray-address: auto
host: 0.0.0.0
store: s3://example-adapters/store
adapter-root:
  - s3://example-training/{tenant}
pipeline-parallel-size: 2
pipelines: 2
max-pipelines: 4
routers: 3
max-loras: 16
max-lora-rank: 32
max-model-len: 16384
host-cache-gb: 16
log-format: json
