{{- if .Values.networkPolicy.enabled }}
{{- /* The first closes every pod of the release to all others; the next two open one port each. */}}
{{- $name := include "lorafleet.name" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lorafleet.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "lorafleet.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-clients
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lorafleet.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-operator
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lorafleet.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8265}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Values.networkPolicy.operatorNamespace | default .Release.Namespace | quote }}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
{{- end }}
