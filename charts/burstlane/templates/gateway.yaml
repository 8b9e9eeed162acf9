{{- if .Values.gateway.enabled }}
{{- $name := printf "%s-gateway" .Release.Name }}
{{- $gateway := .Values.gateway }}
{{- $server := .Values.server }}
{{- $token := required "Set `gateway.tokenSecret` to a Secret whose key `token` is from `burstlane token create NAME --for gateway`." $gateway.tokenSecret }}
{{- if not (or $server.enabled $server.url) }}
{{- fail "The gateway has to reach the server. Set `server.url`." }}
{{- end }}
{{- if not (or $gateway.tls.secret $gateway.tls.plain) }}
{{- fail "Set `gateway.tls.secret`, or `gateway.tls.plain` behind an Ingress or a mesh that adds TLS." }}
{{- end }}
{{- $authority := $server.tls.secret | default (ternary (printf "%s-tls" .Release.Name) "" $server.enabled) }}
{{- $authority = ternary $authority "" $server.tls.enabled }}
{{- $scheme := ternary "HTTP" "HTTPS" (not $gateway.tls.secret) }}
{{- /* Not the server's labels, or its Service would select these pods. */}}
{{- $labels := dict "app.kubernetes.io/name" "burstlane-gateway" "app.kubernetes.io/instance" $name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "burstlane.labels" . | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $gateway.graceSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ toJson $labels }}}
      containers:
        - name: gateway
          image: {{ include "burstlane.image" . | quote }}
          command: [burstlane]
          args:
            - gateway
            - --host=0.0.0.0
            - --port=8760
            - {{ printf "--pool=%s" .Values.pool | quote }}
            - {{ printf "--advertise=%s" (include "burstlane.gatewayUrl" .) | quote }}
            - --grace={{ $gateway.graceSeconds }}s
            {{- with $gateway.domain }}
            - {{ printf "--domain=%s" . | quote }}
            {{- end }}
            {{- if $gateway.tls.secret }}
            - --tls-cert=/etc/burstlane/tls/tls.crt
            - --tls-key=/etc/burstlane/tls/tls.key
            {{- else }}
            - --plain-http
            {{- end }}
          env:
            - {name: BURSTLANE_HOME, value: /var/lib/burstlane/home}
            - {name: BURSTLANE_URL, value: {{ include "burstlane.url" . | quote }}}
            - name: BURSTLANE_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote $token }}, key: token}}
            {{- if $authority }}
            - {name: BURSTLANE_CA_FILE, value: /etc/burstlane/server/ca.crt}
            {{- end }}
            {{- range $gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: http, containerPort: 8760}]
          # It fails until there is a route table, so it can't be a liveness probe.
          readinessProbe:
            httpGet: {path: /-/healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The Service goes on sending connections for a moment.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ toJson $gateway.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /var/lib/burstlane}
            # For the sockets of its SSH connections to direct nodes.
            - {name: tmp, mountPath: /tmp}
            {{- if $authority }}
            - {name: server, mountPath: /etc/burstlane/server}
            {{- end }}
            {{- if $gateway.tls.secret }}
            - {name: tls, mountPath: /etc/burstlane/tls}
            {{- end }}
            {{- range $gateway.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if $authority }}
        - name: server
          secret: {secretName: {{ quote $authority }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
        {{- with $gateway.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range $gateway.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "burstlane.labels" . | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{ toJson $labels }}
  ports: [{name: http, port: 8760, targetPort: http}]
{{- end }}
{{- define "burstlane.gatewayUrl" -}}
{{- $scheme := ternary "http" "https" (not .Values.gateway.tls.secret) }}
{{- .Values.config.gateway_url | default (printf "%s://%s-gateway.%s.svc:8760" $scheme .Release.Name .Release.Namespace) }}
{{- end }}
