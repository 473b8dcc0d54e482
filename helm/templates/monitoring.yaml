{{- if .Values.monitoring.enabled }}
{{- $name := include "lorafleet.name" . }}
{{- $job := include "lorafleet.job" . }}
{{- $labels := merge (include "lorafleet.labels" . | fromYaml) .Values.monitoring.labels }}
{{- /* Any router speaks for the cluster. A ServiceMonitor would scrape each, and count all twice. */}}
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  scrapeInterval: {{ .Values.monitoring.interval }}
  staticConfigs:
    - targets: ["{{ $name }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}"]
      labels: {job: {{ quote $job }}, namespace: {{ quote .Release.Namespace }}}
  authorization:
    type: Bearer
    credentials: {name: {{ include "lorafleet.keys" . | quote }}, key: metrics-key}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"lorafleet\"" (printf "job=%q" $job) | nindent 2 }}
{{- if .Values.monitoring.dashboard }}
{{- $own := dict "uid" (sha1sum $job) "title" (printf "lorafleet: %s" $job) }}
{{- $dashboard := mergeOverwrite (.Files.Get "files/dashboard.json" | fromJson) $own }}
{{- $_ := set (last $dashboard.templating.list) "current" (dict "text" $job "value" $job) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: {{ toJson $dashboard | quote }}
{{- end }}
{{- end }}
