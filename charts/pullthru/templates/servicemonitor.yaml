{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "pullthru.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) }}
spec:
  {{- /* Makes the job `pullthru`, which the alert rules look for. */}}
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "pullthru.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
