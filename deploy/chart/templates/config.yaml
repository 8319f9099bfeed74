{{- $name := include "sparkloom.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $name }}
  labels: {{- include "sparkloom.labels" . | nindent 4 }}
data:
  sparkloom.conf: |
    spark.sparkloom.store={{ .Values.store.uri | default "/var/lib/sparkloom/store" }}
    spark.sparkloom.metricsHost=0.0.0.0
    spark.sparkloom.metricsPort=9464
    {{- if include "sparkloom.isServer" . }}
    spark.master=k8s://https://kubernetes.default.svc
    spark.kubernetes.namespace={{ .Release.Namespace }}
    spark.kubernetes.container.image={{ .Values.image }}
    spark.kubernetes.executor.podTemplateFile=/etc/sparkloom/executor.yaml
    spark.executor.instances={{ .Values.executors.instances }}
    spark.executor.cores={{ .Values.executors.cores }}
    spark.executor.memory={{ .Values.executors.memory }}
    spark.executor.memoryOverhead={{ .Values.executors.memoryOverhead }}
    spark.python.daemon.module=sparkloom_server.executor.daemon
    spark.authenticate=true
    {{- if not (index .Values.conf "spark.ui.filters") }}
    # The UI asks for no token, and other pods could reach it.
    spark.ui.enabled=false
    {{- end }}
    # With these, Spark needs no right but to pods.
    spark.kubernetes.executor.disableConfigMap=true
    spark.kubernetes.driver.service.deleteOnTermination=false
    spark.kubernetes.driver.ownPersistentVolumeClaim=false
    spark.kubernetes.driver.reusePersistentVolumeClaim=false
    {{- end }}
    {{- range $key, $value := .Values.conf }}
    {{ $key }}={{ include "sparkloom.property" $value }}
    {{- end }}
  {{- if include "sparkloom.isServer" . }}
  executor.yaml: |
    apiVersion: v1
    kind: Pod
    metadata:
      labels: {{- include "sparkloom.executorLabels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}-executor
      {{- include "sparkloom.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.executors.nodeSelector }}
      tolerations: {{ toJson .Values.executors.tolerations }}
      containers:
        - name: executor
          {{- include "sparkloom.container" . | nindent 10 }}
          volumeMounts: {{- include "sparkloom.storeMount" . | default "[]" | nindent 12 }}
      volumes: {{- include "sparkloom.storeVolume" . | default "[]" | nindent 8 }}
  {{- end }}
  {{- if include "sparkloom.hasNginx" . }}
  nginx.conf: {{- .Files.Get "nginx.conf" | toYaml | indent 2 }}
  {{- end }}
