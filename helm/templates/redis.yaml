{{- if not .Values.redis.external.address }}
{{- $name := printf "%s-redis" (include "lorafleet.name" .) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "lorafleet.selector" . | nindent 4 }}
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ trunc 52 $name }}
  labels:
    {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels:
      {{- include "lorafleet.selector" . | nindent 6 }}
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        {{- include "lorafleet.selector" . | nindent 8 }}
        app.kubernetes.io/component: redis
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      {{- include "lorafleet.placement" .Values.redis | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson .Values.redis.resources }}
          command: [sh, -c]
          args:
            - |
              case "$REDISCLI_AUTH" in "" | *[!A-Za-z0-9._-]*)
                echo "redis-password goes into a URL: use letters, digits and ._- only." >&2; exit 1
              esac
              exec redis-server --bind '* -::*' --port 6379 --requirepass "$REDISCLI_AUTH" \
                --dir /data --save '' --appendonly yes --appendfsync always \
                --maxmemory-policy noeviction
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: {{ include "lorafleet.keys" . | quote }}, key: redis-password}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, '[ "`redis-cli -p 6379 ping`" = PONG ]']}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ .Values.redis.volume.existingClaim | default $name | quote }}
{{- end }}
