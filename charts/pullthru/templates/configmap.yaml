apiVersion: v1
kind: ConfigMap
{{ include "pullthru.metadata" (dict "root" .) }}
data:
  pullthru.toml: |
    {{- include "pullthru.config" . | nindent 4 }}
  {{- with .Values.extraCAs.pem }}
  extra-cas.crt: {{ toJson . }}
  {{- end }}
