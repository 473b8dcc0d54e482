{{- if .Values.disruptionBudgets }}
{{- $pods := dict "router" .Values.routers.replicas "worker" (include "lorafleet.workerPods" (list . .Values.pipelines)) }}
{{- range $component, $count := $pods }}
{{- if gt (int $count) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "lorafleet.name" $ }}-{{ $component }}s
  labels:
    {{- include "lorafleet.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ sub $count 1 }} # maxUnavailable needs an owner that scales, which a RayCluster is not
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lorafleet.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
{{- end }}
{{- end }}
{{- end }}
