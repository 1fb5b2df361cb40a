{{- $image := required "set `image`: none is published, so build deploy/Containerfile and push it" .Values.image -}}
apiVersion: apps/v1
kind: Deployment
{{ include "etcd-sidecar.metadata" (dict "root" .) }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "etcd-sidecar.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "etcd-sidecar.labels" . | nindent 8 }}
    spec:
      # It never calls the API, and a Service's variables must not pass for flags.
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.webhook.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.webhook.nodeSelector }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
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
            secretName: {{ include "etcd-sidecar.name" . }}-{{ ternary "issued" "generated" .Values.certManager.enabled }}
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
