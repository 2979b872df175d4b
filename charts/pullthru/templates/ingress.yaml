{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "pullthru.metadata" (dict "root" . "annotations" .Values.ingress.annotations) }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .Values.ingress.host }}]
      secretName: {{ include "pullthru.tlsSecret" . | quote }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "pullthru.name" . }}-http
                port: {name: http}
---
apiVersion: v1
kind: Service
{{ include "pullthru.metadata" (dict "root" . "suffix" "-http" "annotations" .Values.ingress.service.annotations) }}
spec:
  type: {{ .Values.ingress.service.type }}
  selector:
    {{- include "pullthru.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- end }}
