{{- with include "pullthru.proxyVariables" . | fromYaml }}
apiVersion: v1
kind: Secret
{{ include "pullthru.metadata" (dict "root" $ "suffix" "-proxy") }}
data:
  {{- range $name, $value := . }}
  {{ $name }}: {{ b64enc $value }}
  {{- end }}
{{- end }}
