{{- $wanted := dict }}
{{- if not .Values.store.url }}{{ $_ := set $wanted "store" .Values.store.volume }}{{ end }}
{{- if .Values.modelCache.enabled }}{{ $_ := set $wanted "models" .Values.modelCache.volume }}{{ end }}
{{- if not .Values.redis.external.address }}{{ $_ := set $wanted "redis" .Values.redis.volume }}{{ end }}
{{- range $use, $volume := $wanted }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "lorafleet.name" $ }}-{{ $use }}
  labels:
    {{- include "lorafleet.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $volume.accessMode }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $volume.size }}}
{{- end }}
{{- end }}
