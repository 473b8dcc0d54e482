{{- $name := include "lorafleet.name" . }}
{{- $workers := .Values.workers }}
{{- $external := .Values.redis.external }}
{{- $most := include "lorafleet.mostPipelines" . | int }}
{{- /* Only messages pass between replicas, and Ray would take 30% of the memory for objects. */}}
{{- $objects := "268435456" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ $name }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  upgradeStrategy:
    type: {{ .Values.upgradeStrategy }}
  rayClusterDeletionDelaySeconds: {{ max 60 .Values.routers.drainSeconds }}
  excludeHeadPodFromServeSvc: true
  serveService:
    {{- include "lorafleet.service" . | nindent 4 }}
  serveConfigV2: |
    proxy_location: Disabled
    logging_config: {log_level: WARNING, enable_access_log: false}
    applications:
      - name: lorafleet
        import_path: lorafleet.cluster.rayservice:build
        route_prefix: null
        deployments:
          - name: Router
            ray_actor_options: {num_cpus: 0, resources: {router: 1}}
          - name: StageReplica
            {{- if $workers.gpus }}
            ray_actor_options: {num_cpus: 1, num_gpus: 1}
            {{- else }}
            ray_actor_options: {num_cpus: {{ $workers.cpuThreads }}}
            {{- end }}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    {{- if .Values.faultTolerance }}
    gcsFaultToleranceOptions:
      {{- if $external.address }}
      redisAddress: {{ quote $external.address }}
      {{- with $external.username }}
      redisUsername: {value: {{ quote . }}}
      {{- end }}
      redisPassword:
        valueFrom: {secretKeyRef: {name: {{ quote $external.existingSecret }}, key: password}}
      {{- else }}
      redisAddress: {{ $name }}-redis:6379
      redisPassword:
        valueFrom: {secretKeyRef: {name: {{ include "lorafleet.keys" . | quote }}, key: redis-password}}
      {{- end }}
    {{- end }}
    {{- if gt $most (int .Values.pipelines) }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ $workers.idleSeconds }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      {{- /* KubeRay gives this container no /tmp of its own. */}}
      securityContext: {{ toJson (omit .Values.securityContext "readOnlyRootFilesystem") }}
    {{- end }}
    headGroupSpec:
      resources: {CPU: "0", GPU: "0"}
      rayStartParams: {object-store-memory: {{ quote $objects }}}
      template:
        {{- include "lorafleet.pod" (dict "root" . "component" "head" "group" .Values.head) | nindent 8 }}
    workerGroupSpecs:
      - groupName: routers
        replicas: {{ .Values.routers.replicas }}
        minReplicas: {{ .Values.routers.replicas }}
        maxReplicas: {{ .Values.routers.replicas }}
        resources: {CPU: "0", GPU: "0", router: "1"}
        rayStartParams: {object-store-memory: {{ quote $objects }}}
        template:
          {{- include "lorafleet.pod" (dict "root" . "component" "router" "group" .Values.routers) | nindent 10 }}
      - groupName: workers
        replicas: {{ include "lorafleet.workerPods" (list . .Values.pipelines) }}
        minReplicas: {{ include "lorafleet.workerPods" (list . .Values.pipelines) }}
        maxReplicas: {{ include "lorafleet.workerPods" (list . $most) }}
        resources:
          CPU: {{ $workers.gpus | default (mul $workers.cpuThreads (include "lorafleet.shards" .)) | quote }}
          GPU: {{ quote $workers.gpus }}
        rayStartParams: {object-store-memory: {{ quote $objects }}}
        template:
          {{- include "lorafleet.pod" (dict "root" . "component" "worker" "group" $workers) | nindent 10 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
