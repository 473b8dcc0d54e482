{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- /* Uploads are large and replies are streamed, so nothing may be buffered either way. */}}
{{- $timeout := $ingress.timeoutSeconds | int | toString }}
{{- $own := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" $ingress.maxBodySize
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $timeout
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $timeout
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "lorafleet.name" . }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
  annotations:
    {{- toYaml (mergeOverwrite $own $ingress.annotations) | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "lorafleet.name" . }}, port: {name: serve}}
{{- end }}
