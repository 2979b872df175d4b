{{- if .Values.serviceAccount.create }}
{{- $account := include "pullthru.metadata" (dict "root" . "annotations" .Values.serviceAccount.annotations) | fromYaml }}
{{- $_ := set $account.metadata "name" (include "pullthru.serviceAccount" .) }}
apiVersion: v1
kind: ServiceAccount
{{ toYaml $account }}
{{- end }}
