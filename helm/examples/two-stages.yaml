# Two to four pipelines of two stages, each stage on an 80 GB GPU of any node; adapters in S3.
model: Qwen/Qwen3-32B
stages: 2
pipelines: 2
maxPipelines: 4
settings:
  max-loras: 16
  max-lora-rank: 32
  max-model-len: 16384
  host-cache-gb: 16
  adapter-root:
    - s3://example-training/{tenant}
routers:
  replicas: 3
workers:
  resources:
    requests: {cpu: 4, memory: 48Gi}
    limits: {memory: 48Gi}
hubToken:
  existingSecret: hub-token
store:
  url: s3://example-adapters/store
  credentialsSecret: adapter-store
modelCache:
  volume: {storageClass: shared-files, size: 200Gi}
ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-tls
networkPolicy:
  operatorNamespace: kuberay
monitoring:
  enabled: true
  labels: {release: kube-prometheus-stack}
