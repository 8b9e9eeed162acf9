{{- $name := include "burstlane.globalName" . }}
{{- $kinds := include "burstlane.kinds" . | fromJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "burstlane.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "burstlane.labels" . | nindent 4 }}
rules:
  # To count everybody's work, and to find the objects and namespaces that are marked for adoption.
  - {apiGroups: [""], resources: [nodes, pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  {{- range $group, $plurals := $kinds }}
  - {apiGroups: [{{ quote $group }}], resources: {{ toJson $plurals }}, verbs: [list, watch]}
  {{- end }}
  # To see the GPUs that are given out by dynamic resource allocation.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  {{- if include "burstlane.namespaces" . | fromJson }}
  # To say why a marked object is not adopted, also where its namespace is no team's.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if include "burstlane.rentsNodes" . }}
  # A JobSet is held to its rented nodes by a label on them.
  - {apiGroups: [""], resources: [nodes], verbs: [patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "burstlane.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}]
{{- range $namespace, $_ := include "burstlane.namespaces" . | fromJson }}
{{- if and $.Values.namespaces.create (ne $namespace $.Release.Namespace) (not (lookup "v1" "Namespace" "" $namespace)) }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  labels: {{ toJson $.Values.namespaces.labels }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "burstlane.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
  # To clear an adopted Job's start time, without which it can't be moved to other nodes.
  - {apiGroups: [batch], resources: [jobs/status], verbs: [patch]}
  {{- range $group, $plurals := $kinds }}
  - {apiGroups: [{{ quote $group }}], resources: {{ toJson $plurals }}, verbs: [patch, delete]}
  {{- end }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # To copy adopted objects' output for `burstlane logs`.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # To ask for GPUs where only resource claims get them.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create]}
  # Each attempt's orders. They go with their Job, so none is ever read or deleted.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # To find the pods of a Deployment that is a service's baseline.
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  # To say why a pod does not start.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "burstlane.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $.Release.Name }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
