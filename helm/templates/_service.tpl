{{/*
The Service is the chart's, and KubeRay is told of the same one. KubeRay sets its selector, and at
each switch of clusters writes this spec again. It never changes an existing Service otherwise.
*/}}
{{- define "lorafleet.service" -}}
metadata:
  name: {{ include "lorafleet.name" . }}
  labels:
    {{- include "lorafleet.selector" . | nindent 4 }}
    app.kubernetes.io/managed-by: {{ .Release.Service }}
  {{- /* With these the Service is still Helm's if it is deleted, and KubeRay makes it again. */}}
  {{- $owner := dict "meta.helm.sh/release-name" .Release.Name "meta.helm.sh/release-namespace" .Release.Namespace }}
  annotations: {{ toJson (merge $owner .Values.service.annotations) }}
spec:
  type: {{ .Values.service.type }}
  ports:
    # KubeRay selects every worker pod, but only routers have a port of this name.
    - {name: serve, port: {{ .Values.service.port }}, targetPort: serve}
{{- end }}

{{/* The Service as JSON, if KubeRay made it for the chart 0.1.0. Helm will not touch that one. */}}
{{- define "lorafleet.kuberaysService" -}}
{{- $found := lookup "v1" "Service" .Release.Namespace (include "lorafleet.name" .) }}
{{- $made := dig "metadata" "labels" "ray.io/originated-from-cr-name" "" $found }}
{{- if and $made (not (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found)) }}
{{- toJson $found }}
{{- end }}
{{- end }}

{{/* The command that makes that Service Helm's, and leaves KubeRay only the selector as its field. */}}
{{- define "lorafleet.handOver" -}}
{{- $own := (include "lorafleet.service" . | fromYaml).metadata }}
{{- $fields := dict "f:spec" (dict "f:selector" dict) }}
{{- $metadata := dict
  "labels" (pick $own.labels "app.kubernetes.io/managed-by")
  "annotations" (pick $own.annotations "meta.helm.sh/release-name" "meta.helm.sh/release-namespace")
  "managedFields" (list (dict "manager" "kuberay-operator" "operation" "Update" "apiVersion" "v1" "fieldsType" "FieldsV1" "fieldsV1" $fields))
-}}
kubectl -n {{ .Release.Namespace }} patch service {{ $own.name }} --type merge -p {{ dict "metadata" $metadata | toJson | squote }}
{{- end }}
