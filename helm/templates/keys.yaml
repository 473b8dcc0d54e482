{{- if not .Values.keys.existingSecret }}
{{- $name := include "lorafleet.keys" . }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- range list "admin-key" "api-key" "metrics-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
