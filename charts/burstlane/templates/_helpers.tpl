{{- define "burstlane.selector" -}}
app.kubernetes.io/name: burstlane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "burstlane.labels" -}}
{{ include "burstlane.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* For what lies outside the release's namespace, where two releases must not collide. */}}
{{- define "burstlane.globalName" -}}
burstlane.{{ .Release.Namespace }}.{{ .Release.Name }}
{{- end }}

{{- define "burstlane.image" -}}
{{ required "Set `image` to burstlane's image, built from its Dockerfile." .Values.image }}
{{- end }}

{{- define "burstlane.url" -}}
{{- $scheme := ternary "https" "http" .Values.server.tls.enabled }}
{{- .Values.server.url | default (printf "%s://%s.%s.svc:8750" $scheme .Release.Name .Release.Namespace) }}
{{- end }}

{{/* burstlane.yaml, with pods told to take the supervisor from this chart's image. */}}
{{- define "burstlane.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $pool := get $config.pools .Values.pool | default dict }}
{{- if ne (get $pool "engine") "kubernetes" }}
{{- fail (printf "`config.pools.%s` has to have `engine: kubernetes`. Set `pool` to the one that does." .Values.pool) }}
{{- end }}
{{- $settings := $pool.kubernetes | default dict }}
{{- if not (or $settings.supervisor_image $settings.supervisor_path) }}
{{- $_ := set $pool "kubernetes" (set $settings "supervisor_image" (include "burstlane.image" .)) }}
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $config "gateway_url" (include "burstlane.gatewayUrl" .) }}
{{- end }}
{{- toJson $config }}
{{- end }}

{{/* The namespaces of the teams that are enforced, as the keys of a JSON object. */}}
{{- define "burstlane.namespaces" -}}
{{- $config := .Values.config }}
{{- $pool := get $config.pools .Values.pool | default dict }}
{{- $listed := ($pool.kubernetes | default dict).namespaces | default dict }}
{{- $found := dict }}
{{- range $name, $team := $config.teams | default (dict "default" dict) }}
{{- if eq (($team | default dict).mode | default $config.mode | default "enforce" | lower) "enforce" }}
{{- $plain := regexReplaceAll "[^a-z0-9]+" (printf "burstlane-%s" $name | lower) "-" | trunc 63 | trimSuffix "-" }}
{{- $_ := set $found (get $listed $name | default $plain | toString) true }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* The kinds that can be adopted beside Jobs, as a JSON object of their plurals by API group. */}}
{{- define "burstlane.kinds" -}}
{{- $pool := get .Values.config.pools .Values.pool | default dict }}
{{- $found := dict "jobset.x-k8s.io" (list "jobsets") "kubeflow.org" (list "pytorchjobs") "trainer.kubeflow.org" (list "trainjobs") "ray.io" (list "rayjobs") }}
{{- range ($pool.kubernetes | default dict).kinds }}
{{- $group := splitList "/" .api | first }}
{{- $_ := set $found $group (append (get $found $group | default list) .plural | uniq) }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{- define "burstlane.rentsNodes" -}}
{{- if include "burstlane.namespaces" . | fromJson }}
{{- range .Values.config.pools }}
{{- if and .cloud (eq (.joins | default (ternary $.Values.pool "" (hasKey . "boot_command"))) $.Values.pool) }}true{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the server's pod and the uninstall hook's have in common. */}}
{{- define "burstlane.pod" -}}
serviceAccountName: {{ .Release.Name }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.server.nodeSelector }}
tolerations: {{ toJson .Values.server.tolerations }}
{{- end }}

{{- define "burstlane.container" -}}
image: {{ include "burstlane.image" . | quote }}
command: [burstlane]
resources: {{ toJson .Values.server.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
