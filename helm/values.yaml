# docs/kubernetes.md explains these. No value holds a key or a password: they stay in Secrets.

model: "" # required: a hub id, or a folder on a mounted volume
stages: 1 # in each pipeline
shards: 1 # in each stage; each takes one GPU, all in one pod
pipelines: 1
maxPipelines: 0 # above `pipelines`, it turns autoscaling on

# The other flags of `lorafleet serve`, as in a --config file.
settings:
  log-format: json
  host-cache-gb: 8 # for each stage; its default would follow the node's memory, not the pod's

image:
  repository: lorafleet # built from the Dockerfile
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# NewCluster starts a second cluster and then moves the traffic, so it needs twice the GPUs.
# None leaves the running cluster alone until you delete its RayCluster.
upgradeStrategy: NewCluster

# Puts all Ray pods on one node. Without it, the store and the model cache must be ReadWriteMany.
singleNode: false

head: # also hashes the model's weights, the first time that it sees them
  resources:
    requests: {cpu: 1, memory: 8Gi}
    limits: {memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

routers:
  replicas: 2
  spread: required # over the nodes that may run them; with `preferred`, two may share a node
  drainSeconds: 60 # for running requests, when a pod is deleted
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  gpus: 1 # in each pod: `shards`, or a multiple of it; with 0, a pod runs one stage on the CPU
  gpuResource: nvidia.com/gpu
  cpuThreads: 2 # of a stage, or of each of its shards, on the CPU
  sharedMemory: 4Gi # /dev/shm, for NCCL and Ray; it counts towards the memory limit
  drainSeconds: 120 # for running requests, when a pod is deleted
  idleSeconds: 120 # before autoscaling removes a pod without a stage
  runtimeClassName: ""
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {memory: 32Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

keys:
  # A Secret with admin-key, metrics-key, redis-password and, if you like, api-key.
  # Without one, the chart makes all four at the first install, and keeps them.
  existingSecret: ""

hubToken:
  existingSecret: ""
  key: token

store:
  url: "" # such as s3://bucket/prefix, in place of the volume
  credentialsSecret: "" # its keys become variables: AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL …
  volume:
    existingClaim: ""
    accessMode: ReadWriteMany
    storageClass: ""
    size: 200Gi

modelCache:
  enabled: true # or else each pod downloads the model for itself, whenever it starts
  volume:
    existingClaim: ""
    accessMode: ReadWriteMany
    storageClass: ""
    size: 100Gi

redis:
  external:
    address: "" # HOST:PORT, or rediss://HOST:PORT, in place of the chart's own Redis
    existingSecret: "" # with `url` (the whole URL, password included) and `password`
    username: ""
  image: redis:7.2-alpine
  volume:
    existingClaim: ""
    accessMode: ReadWriteOnce
    storageClass: ""
    size: 8Gi
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

faultTolerance: true # keeps Ray's own state in Redis, so that workers outlive the head

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  maxBodySize: "0" # no limit: lorafleet has its own, and says which was passed
  timeoutSeconds: 3600
  annotations: {}

networkPolicy:
  enabled: true
  operatorNamespace: "" # where KubeRay's operator runs; by default the release's namespace
  clients: [] # NetworkPolicy peers that may call the API, Prometheus among them; empty is everyone

disruptionBudgets: true

monitoring:
  enabled: false # a ScrapeConfig and a PrometheusRule, which need the Prometheus operator
  labels: {} # by which your Prometheus selects them
  interval: 15s
  dashboard: true # a ConfigMap for Grafana's sidecar, if monitoring is enabled

serviceAccount:
  annotations: {} # such as a cloud role for the store

# For every Ray pod.
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
