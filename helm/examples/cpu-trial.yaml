# A small model on one node without a GPU, as in kind or minikube. It asks for 3 CPUs and 10 GiB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
singleNode: true
upgradeStrategy: None
settings:
  max-loras: 4
  host-cache-gb: 0.25
  kv-cache-tokens: 16384
  lora-modules:
    - pirate=/opt/lorafleet/examples/pirate
head:
  resources:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 4Gi}
routers:
  replicas: 1
  drainSeconds: 10
  resources:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 4Gi}
workers:
  gpus: 0
  sharedMemory: 512Mi
  resources:
    requests: {cpu: 1750m, memory: 3Gi}
    limits: {memory: 4Gi}
store:
  volume: {accessMode: ReadWriteOnce, size: 5Gi}
modelCache:
  volume: {accessMode: ReadWriteOnce, size: 5Gi}
