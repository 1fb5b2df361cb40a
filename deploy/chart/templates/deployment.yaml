{{- $image := required "set `image`: none is published, so build deploy/Containerfile and push it" .Values.image -}}
{{- $cniNodes := dict -}}
{{- if and (.Values.cni).enabled (dig "labelNodes" true .Values.cni) -}}
{{- $cniNodes = dict "etcd-sidecar/cni" "true" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "etcd-sidecar.metadata" (dict "root" .) }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "etcd-sidecar.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "etcd-sidecar.labels" . | fromYaml) (.Values.webhook.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.webhook.podAnnotations }}
    spec:
      # It never calls the API, and a Service's variables must not pass for flags.
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.webhook.imagePullSecrets }}
      {{- /* Until some node has the plugin, an upgrade leaves the old replicas to inject as they did. */}}
      nodeSelector: {{ merge (dict) (.Values.webhook.nodeSelector | default dict) $cniNodes | toJson }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      affinity: {{ toJson .Values.webhook.affinity }}
      priorityClassName: {{ .Values.webhook.priorityClassName | quote }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "etcd-sidecar.selector" . | nindent 14 }}
      containers:
        - name: webhook
          image: {{ $image | quote }}
          args:
            - webhook
            - {{ print "--image=" $image | quote }}
            - --secret={{ .Values.sidecar.secret }}
            - --proxy-uid={{ int64 .Values.sidecar.uid }}
            {{- if and (.Values.cni).enabled (ne (toString .Values.sidecar.captureBy) "init") }}
            - --capture-by=cni
            {{- end }}
            {{- range .Values.sidecar.locked }}
            - --locked={{ . }}
            {{- end }}
            {{- with .Values.sidecar.namespaces }}
            - {{ print "--namespaces=" (toJson .) | replace "$" "$$" | quote }}
            {{- end }}
            {{- range $name, $value := .Values.sidecar.defaults }}
            {{- /* As JSON, a large number keeps its digits. The kubelet reads `$$` as `$`. */}}
            - {{ printf "--default=%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value)) | replace "$" "$$" | quote }}
            {{- end }}
            {{- if $cniNodes }}
            - --select-cni-nodes
            {{- end }}
            - --bind={{ .Values.webhook.port }}
            - --log-format={{ .Values.webhook.logFormat }}
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }}}
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: https}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: https}
            timeoutSeconds: 3
            failureThreshold: 6
          resources: {{ toJson .Values.webhook.resources }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: serving, mountPath: /etc/etcd-sidecar/serving, readOnly: true}
      volumes:
        - name: serving
          secret:
            secretName: {{ include "etcd-sidecar.servingSecret" . }}
---
apiVersion: v1
kind: Service
{{ include "etcd-sidecar.metadata" (dict "root" .) }}
spec:
  selector: {{- include "etcd-sidecar.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "etcd-sidecar.metadata" (dict "root" .) }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "etcd-sidecar.selector" . | nindent 6 }}
