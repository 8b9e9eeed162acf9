{{- $name := printf "burstlane-pool.%s.%s" .Release.Namespace .Release.Name }}
{{- $account := dict "kind" "ServiceAccount" "name" .Release.Name "namespace" .Release.Namespace }}
{{- $subjects := toJson (append .Values.subjects $account) }}
{{- $namespaces := .Values.namespaces }}
{{- range .Values.teams }}
{{- $namespaces = append $namespaces (regexReplaceAll "[^a-z0-9]+" (printf "burstlane-%s" . | lower) "-" | trunc 63 | trimSuffix "-") }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  # To check each node, to see when it goes, and to find our own Jobs.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  # To read the autoscaler's answers, and when a node went while the server was away.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ $subjects }}
{{- range $namespace := uniq $namespaces }}
{{- if and (ne $namespace $.Release.Namespace) (not (lookup "v1" "Namespace" "" $namespace)) }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ $namespace | quote }}}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # The way to each node's link pod. A WebSocket needs the first verb, and newer clusters both.
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  # Each attempt's orders. They go with their Job, so none is ever read or deleted.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ $namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $subjects }}
{{- if $.Values.networkPolicies }}
---
# Home and its gateways come through port-forwards, which no policy binds.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}, namespace: {{ $namespace | quote }}}
spec:
  podSelector:
    matchExpressions: [{key: burstlane/owner, operator: Exists}]
  policyTypes: [Ingress]
  ingress: [{from: [{podSelector: {}}]}]
---
# Work with restricted data reaches only the cluster, private addresses and what `internet` lists.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}.sealed, namespace: {{ $namespace | quote }}}
spec:
  podSelector: {matchLabels: {burstlane/sealed: "true"}}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector: {}
        {{- $private := list "10.0.0.0/8" "172.16.0.0/12" "192.168.0.0/16" "169.254.0.0/16" "fc00::/7" }}
        {{- range concat $private $.Values.internet }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}
