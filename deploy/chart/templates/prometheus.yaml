{{- if .Values.prometheus.enabled }}
{{- $labels := merge (include "sparkloom.labels" . | fromYaml) .Values.prometheus.labels | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "sparkloom.name" . | quote }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{- include "sparkloom.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings: [{targetLabel: job, replacement: sparkloom}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "sparkloom.name" . | quote }}
  labels: {{ $labels }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
