{{/* pullthru.toml: what the chart works out, under `config`. */}}
{{- define "pullthru.config" -}}
{{- $values := .Values -}}
{{- $listen := dict "https" "0.0.0.0:5000" "admin" "0.0.0.0:5001" -}}
{{- if $values.intercept.enabled }}{{ $_ := set $listen "intercept" "0.0.0.0:5002" }}{{ end -}}
{{- if $values.ingress.enabled }}{{ $_ := set $listen "http" "0.0.0.0:5080" }}{{ end -}}

{{- $service := printf "%s.%s.svc" (include "pullthru.name" .) .Release.Namespace -}}
{{- $names := concat (include "pullthru.publicNames" . | fromJsonArray) (list $values.service.loadBalancerIP $values.service.clusterIP $service (printf "%s.%s" $service $values.clusterDomain)) -}}
{{- $tls := dict "names" (without $names "" "None" | uniq) -}}
{{- if include "pullthru.tlsSecret" . -}}
{{- $_ := merge $tls (dict "cert" "/etc/pullthru/tls/tls.crt" "key" "/etc/pullthru/tls/tls.key") -}}
{{- end -}}
{{- if $values.tls.caSecret -}}
{{- $_ := merge $tls (dict "ca_cert" "/etc/pullthru/ca/tls.crt" "ca_key" "/etc/pullthru/ca/tls.key") -}}
{{- end -}}

{{- $roots := list -}}
{{- if $values.extraCAs.pem }}{{ $roots = append $roots "/etc/pullthru/config/extra-cas.crt" }}{{ end -}}
{{- if $values.extraCAs.existingConfigMap }}{{ $roots = append $roots (printf "/etc/pullthru/extra-cas/%s" $values.extraCAs.key) }}{{ end -}}

{{- $access := dict -}}
{{- if $values.access.credentialsSecret }}{{ $_ := set $access "credentials_file" "/etc/pullthru/credentials/.dockerconfigjson" }}{{ end -}}
{{- if $values.access.htpasswdSecret }}{{ $_ := set $access "htpasswd" "/etc/pullthru/htpasswd/htpasswd" }}{{ end -}}

{{- $sections := dict "listen" $listen "tls" $tls "egress" (dict "ca_files" $roots) "access" $access "cache" (dict "max_size" (include "pullthru.maxSize" $values.persistence.size)) -}}
data_dir = "/var/lib/pullthru"
{{- range $name, $section := mergeOverwrite $sections (omit $values.config "upstreams" | deepCopy) }}
{{- include "pullthru.table" (list $name $section) }}
{{- end }}
{{- range $name, $upstream := $values.config.upstreams }}
{{- include "pullthru.table" (list (printf "upstreams.%s" (quote $name)) $upstream) }}
{{- end }}
{{- end }}

{{/* Helm 3's toToml writes 4 as 4.0. JSON's strings, numbers and lists are valid TOML. */}}
{{- define "pullthru.table" }}

[{{ first . }}]
{{- range $key, $value := last . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* 90% of a volume, which leaves room for the index and the file system's own needs. */}}
{{- define "pullthru.maxSize" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $bytes := mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]+$" .)) -}}
{{- divf (mulf $bytes 0.9) 1048576 | int64 }}MiB
{{- end }}
