{{- with include "lorafleet.kuberaysService" . | default "{}" | fromJson }}
{{- /* The Service stays as it is, so a value that says otherwise would be ignored. */}}
{{- $wanted := $.Values.service }}
{{- $annotations := .metadata.annotations | default dict }}
{{- $same := and (eq .spec.type $wanted.type) (eq (int (first .spec.ports).port) (int $wanted.port)) }}
{{- range $name, $value := $wanted.annotations }}
{{- $same = and $same (hasKey $annotations $name) (eq (get $annotations $name) $value) }}
{{- end }}
{{- if not $same }}
{{- fail (printf "KubeRay made the Service %s, and would not apply the values under `service` to it. Hand it over to Helm with this command, upgrade once with the values that the Service has now, and then change them:\n%s\n" .metadata.name (include "lorafleet.handOver" $)) }}
{{- end }}
{{- else }}
apiVersion: v1
kind: Service
{{ include "lorafleet.service" . }}
{{- end }}
