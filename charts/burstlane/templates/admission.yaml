{{- if and .Values.admissionPolicies (include "burstlane.namespaces" . | fromJson) }}
{{- $name := include "burstlane.globalName" . }}
{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name }}
{{- $kinds := include "burstlane.kinds" . | fromJson }}
{{- $policies := list "own-objects" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}.own-objects
  labels: {{- include "burstlane.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, pods], operations: [UPDATE, DELETE]}
      {{- range $group, $plurals := $kinds }}
      - {apiGroups: [{{ quote $group }}], apiVersions: ["*"], resources: {{ toJson $plurals }}, operations: [UPDATE, DELETE]}
      {{- end }}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, jobs/status], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: by-burstlane
      expression: request.userInfo.username == {{ quote $account }}
  variables:
    - name: marked
      expression: >-
        has(oldObject.metadata.labels) &&
        oldObject.metadata.labels.exists(key, key in ['burstlane/owner', 'burstlane/adopt'])
    - name: in_marked_namespace
      expression: >-
        request.operation == 'UPDATE' && has(oldObject.metadata.namespace) &&
        has(namespaceObject.metadata.labels) && 'burstlane/adopt' in namespaceObject.metadata.labels
    # Its controller makes it anew, without the node selector of where it last ran.
    - name: suspended_child
      expression: >-
        request.operation == 'DELETE' && request.resource.resource == 'jobs' &&
        oldObject.spec.?suspend.orValue(false) &&
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'JobSet')
  validations:
    - expression: variables.marked || variables.in_marked_namespace || variables.suspended_child
      message: burstlane may change only what it made, or was given with the label burstlane/adopt.
{{- if include "burstlane.rentsNodes" . }}
{{- $policies = append $policies "rented-nodes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}.rented-nodes
  labels: {{- include "burstlane.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE, UPDATE]}
  matchConditions:
    # The Job controller only copies what a Job was allowed, and DaemonSets belong on every node.
    - name: by-somebody-else
      expression: >-
        !(request.userInfo.username in [{{ quote $account }},
          'system:serviceaccount:kube-system:job-controller',
          'system:serviceaccount:kube-system:daemon-set-controller'])
    # So do the other kinds' controllers, which are known by their right to report on the owner.
    # Only the first owner is asked about, because an expression may afford just two such checks.
    - name: by-no-controller
      expression: >-
        !(request.userInfo.username.startsWith('system:serviceaccount:') &&
          has(object.metadata.ownerReferences) &&
          [object.metadata.ownerReferences[0]].exists(owner,
            owner.apiVersion.split('/')[0] in {{ keys $kinds | sortAlpha | toJson }} &&
            authorizer.group(owner.apiVersion.split('/')[0]).resource(owner.kind.lowerAscii() + 's')
              .subresource('status').namespace(request.namespace).check('update').allowed()))
  variables:
    - name: tolerated
      expression: >-
        [dyn(object), dyn(oldObject)].map(it, it != null &&
          (has(it.spec.template) ? it.spec.template.spec : it.spec).?tolerations.orValue([])
            .exists(each, each.?key.orValue('') == 'burstlane/rented'))
  validations:
    - expression: "!variables.tolerated[0] || variables.tolerated[1]"
      message: >-
        Only burstlane places work on rented nodes. Remove the toleration, and create the Job
        suspended with the label burstlane/adopt.
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}.{{ . }}
  labels: {{- include "burstlane.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}.{{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
