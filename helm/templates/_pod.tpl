{{/* The --config file. It holds no key. */}}
{{- define "lorafleet.config" -}}
{{- $own := dict
  "model" .Values.model
  "device" (ternary "cuda" "cpu" (gt (int .Values.workers.gpus) 0))
  "pipeline-parallel-size" .Values.stages
  "tensor-parallel-size" (include "lorafleet.shards" . | int)
  "pipelines" .Values.pipelines
  "max-pipelines" (include "lorafleet.mostPipelines" . | int)
  "routers" .Values.routers.replicas
  "host" "0.0.0.0"
  "port" 8000
  "state-dir" "/lorafleet/state"
  "store" (.Values.store.url | default "/lorafleet/store")
}}
{{- /* A pod's drain may outlast a replica's default. A shorter one ends with the pod. */}}
{{- if gt (int .Values.routers.drainSeconds) 60 }}
{{- $_ := set $own "router-drain-seconds" (int .Values.routers.drainSeconds) }}
{{- end }}
{{- if gt (int .Values.workers.drainSeconds) 300 }}
{{- $_ := set $own "pipeline-drain-seconds" (int .Values.workers.drainSeconds) }}
{{- end }}
{{- /* Ray sends a replica's output to files; this is the container's own. */}}
{{- $log := dict "log-file" "/proc/1/fd/1" }}
{{- toYaml (mergeOverwrite $log (deepCopy .Values.settings) $own) }}
{{- end }}

{{- define "lorafleet.env" -}}
{{- $keys := include "lorafleet.keys" . -}}
- {name: LORAFLEET_CONFIG, value: /lorafleet/config/config.yaml}
- name: LORAFLEET_ADMIN_KEY
  valueFrom: {secretKeyRef: {name: {{ quote $keys }}, key: admin-key}}
- name: LORAFLEET_METRICS_KEY
  valueFrom: {secretKeyRef: {name: {{ quote $keys }}, key: metrics-key}}
- name: LORAFLEET_API_KEY
  valueFrom: {secretKeyRef: {name: {{ quote $keys }}, key: api-key, optional: true}}
{{- if .Values.redis.external.address }}
- name: LORAFLEET_REDIS_URL
  valueFrom: {secretKeyRef: {name: {{ quote .Values.redis.external.existingSecret }}, key: url}}
{{- else }}
{{- /* KubeRay keeps the name REDIS_PASSWORD for itself. */}}
- name: CATALOGUE_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ quote $keys }}, key: redis-password}}
- name: LORAFLEET_REDIS_URL
  value: redis://:$(CATALOGUE_PASSWORD)@{{ include "lorafleet.name" . }}-redis:6379/0
{{- end }}
{{- with .Values.hubToken.existingSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.hubToken.key }}}}
{{- end }}
- {name: HOME, value: /lorafleet/home}
- {name: HF_HOME, value: /lorafleet/models}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_ENABLE_AUTO_CONNECT, value: "0"}
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
- {name: RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S, value: "1"}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A Ray pod's template. Takes root, component, and that component's values as group. */}}
{{- define "lorafleet.pod" -}}
{{- $root := .root }}{{ $values := .root.Values }}{{ $group := deepCopy .group }}
{{- $name := include "lorafleet.name" $root }}
{{- $worker := eq .component "worker" }}
{{- $drain := int $group.drainSeconds }}
{{- if and $worker $group.gpus }}
{{- $_ := mergeOverwrite $group.resources (dict "limits" (dict $group.gpuResource $group.gpus)) }}
{{- end }}
{{- if $values.singleNode }}
{{- $others := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "head" "router" "worker") }}
{{- $selector := dict "matchLabels" (include "lorafleet.selector" $root | fromYaml) "matchExpressions" (list $others) }}
{{- $rule := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := append (dig "podAffinity" $rule list $group.affinity) (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector) }}
{{- $_ := mergeOverwrite $group.affinity (dict "podAffinity" (dict $rule $terms)) }}
{{- /* Whichever pod is placed first decides the node, so each must choose one that suits a worker. */}}
{{- $_ := mergeOverwrite $group.nodeSelector $values.workers.nodeSelector }}
{{- $_ := set $group "tolerations" (concat $group.tolerations $values.workers.tolerations | uniq) }}
{{- end -}}
metadata:
  labels:
    {{- include "lorafleet.selector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ .component }}
  annotations:
    {{- /* Not in a ConfigMap, which an upgrade would change under the cluster that still serves. */}}
    lorafleet/config: |
      {{- include "lorafleet.config" $root | nindent 6 }}
    {{- with $values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  serviceAccountName: {{ $name }}
  automountServiceAccountToken: {{ and (eq .component "head") (gt (int $values.maxPipelines) (int $values.pipelines)) }}
  enableServiceLinks: false # a Service called lorafleet would set LORAFLEET_PORT
  securityContext: {{ toJson $values.podSecurityContext }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  {{- with $group.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  {{- include "lorafleet.placement" $group | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $drain 20 }}
  {{- if and (eq .component "router") (not $values.singleNode) }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: {{ ternary "ScheduleAnyway" "DoNotSchedule" (eq (toString $group.spread) "preferred") }}
      nodeTaintsPolicy: Honor # or a node that takes no router would hold up every second one
      matchLabelKeys: [ray.io/cluster] # in an upgrade, the old cluster's routers do not count
      labelSelector:
        matchLabels:
          {{- include "lorafleet.selector" $root | nindent 10 }}
          app.kubernetes.io/component: router
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default $root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{ toJson $values.securityContext }}
      resources: {{ toJson $group.resources }}
      env:
        {{- include "lorafleet.env" $root | nindent 8 }}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ quote $drain }}}
        {{- if not (and $worker $group.gpus) }}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- end }}
      {{- with $values.store.credentialsSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      {{- /* KubeRay's own probes ask Serve's proxy, which is off. */}}
      livenessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        initialDelaySeconds: 30
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 120 # as long as a node waits for a lost head
      {{- if eq .component "router" }}
      ports:
        - {name: serve, containerPort: 8000}
      readinessProbe:
        httpGet: {path: /ready, port: serve}
        periodSeconds: 1 # in an upgrade, KubeRay moves the Service without waiting for this
        timeoutSeconds: 5
        failureThreshold: 5
      lifecycle:
        preStop: # listens on until every node has seen it leave the Service
          exec: {command: [sleep, "5"]}
      {{- else }}
      {{- if not $worker }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
      {{- end }}
      readinessProbe:
        {{- if $worker }}
        httpGet: {path: /api/healthz, port: 52365}
        {{- else }}
        httpGet: {path: /api/gcs_healthz, port: dashboard}
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- end }}
      volumeMounts:
        - {name: config, mountPath: /lorafleet/config}
        - {name: home, mountPath: /lorafleet/home}
        - {name: state, mountPath: /lorafleet/state}
        - {name: models, mountPath: /lorafleet/models}
        {{- if not $values.store.url }}
        - {name: store, mountPath: /lorafleet/store}
        {{- end }}
        - {name: tmp, mountPath: /tmp}
        - {name: shared-mem, mountPath: /dev/shm}
        {{- with $values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: config
      downwardAPI:
        items:
          - path: config.yaml
            fieldRef: {fieldPath: "metadata.annotations['lorafleet/config']"}
    - {name: home, emptyDir: {}}
    - {name: state, emptyDir: {}}
    - name: models
      {{- if $values.modelCache.enabled }}
      persistentVolumeClaim:
        claimName: {{ $values.modelCache.volume.existingClaim | default (printf "%s-models" $name) | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- if not $values.store.url }}
    - name: store
      persistentVolumeClaim:
        claimName: {{ $values.store.volume.existingClaim | default (printf "%s-store" $name) | quote }}
    {{- end }}
    - {name: tmp, emptyDir: {}}
    - name: shared-mem
      emptyDir: {medium: Memory, sizeLimit: {{ $group.sharedMemory | default "512Mi" | quote }}}
    {{- with $values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
