# A 70B base on one node with four GPUs of 80 GB, each of which holds a shard of every layer.
model: meta-llama/Llama-3.3-70B-Instruct
shards: 4
singleNode: true
upgradeStrategy: None # there are no four more GPUs for a second cluster
settings:
  max-loras: 32
  max-lora-rank: 32
  max-model-len: 32768
  host-cache-gb: 32
workers:
  gpus: 4
  sharedMemory: 8Gi
  resources:
    requests: {cpu: 12, memory: 96Gi}
    limits: {memory: 96Gi}
  nodeSelector:
    nvidia.com/gpu.present: "true" # set by NVIDIA's GPU operator
hubToken:
  existingSecret: hub-token # the model is gated
store:
  volume: {accessMode: ReadWriteOnce, size: 500Gi}
modelCache:
  volume: {accessMode: ReadWriteOnce, size: 200Gi} # the weights have 132 GiB
