{{- define "lorafleet.name" -}}
{{- $name := ternary .Release.Name (printf "%s-lorafleet" .Release.Name) (contains "lorafleet" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,46}$" $name) -}}
{{- fail (printf "KubeRay refuses the name %s: use at most 47 letters, digits and dashes, a letter first." $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* Without app.kubernetes.io/name, which KubeRay sets on its pods and selects the head by. */}}
{{- define "lorafleet.selector" -}}
app.kubernetes.io/part-of: lorafleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lorafleet.labels" -}}
{{ include "lorafleet.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "lorafleet.keys" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" (include "lorafleet.name" .)) }}
{{- end }}

{{/* The Prometheus job, which the alerts select by. */}}
{{- define "lorafleet.job" -}}
{{ .Release.Namespace }}/{{ include "lorafleet.name" . }}
{{- end }}

{{- define "lorafleet.mostPipelines" -}}
{{- if and .Values.maxPipelines (lt (int .Values.maxPipelines) (int .Values.pipelines)) -}}
{{- fail "maxPipelines cannot be less than pipelines." -}}
{{- end -}}
{{ max .Values.pipelines .Values.maxPipelines }}
{{- end }}

{{- define "lorafleet.shards" -}}
{{- $shards := int (.Values.shards | default 1) -}}
{{- if mod .Values.workers.gpus $shards -}}
{{- fail (printf "A stage's %d shards must be in one pod: set workers.gpus to %d, or a multiple of it." $shards $shards) -}}
{{- end -}}
{{ $shards }}
{{- end }}

{{/* How many worker pods hold a number of pipelines. Takes the root and that number. */}}
{{- define "lorafleet.workerPods" -}}
{{- $values := (first .).Values -}}
{{- $each := max 1 (div $values.workers.gpus (include "lorafleet.shards" (first .))) -}}
{{ div (add (mul $values.stages (last .)) $each -1) $each }}
{{- end }}

{{- define "lorafleet.placement" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
affinity: {{ toJson .affinity }}
{{- end }}
