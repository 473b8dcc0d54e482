# One node with one GPU of 40 GB or more, and ordinary volumes.
model: Qwen/Qwen3-8B
singleNode: true
upgradeStrategy: None # there is no second GPU for a second cluster
settings:
  max-loras: 16
  max-lora-rank: 32
  max-model-len: 16384
routers:
  replicas: 1
workers:
  nodeSelector:
    nvidia.com/gpu.present: "true" # set by NVIDIA's GPU operator
store:
  volume: {accessMode: ReadWriteOnce}
modelCache:
  volume: {accessMode: ReadWriteOnce}
