# "server" runs Spark with the plugin, and executors as pods. "gateway" stands before a Spark that you have.
mode: server

# Built from deploy/Dockerfile. Required.
image: ""
imagePullSecrets: []

store:
  # A bucket, such as s3://corp/sparkloom or abfss://lake@corp.dfs.core.windows.net/sparkloom.
  # A gateway needs one, since its upstream's executors use it too.
  uri: ""
  # Without a URI, a server keeps its store on a volume that all its pods mount. It outlives the release.
  existingClaim: ""
  storageClass: ""
  size: 200Gi

# The names of Secrets in the release's namespace.
secrets:
  # Each key becomes an environment variable of all pods, as AWS_ACCESS_KEY_ID would.
  environment: ""
  # For a gateway. Its key "url" holds the upstream's address: sc://host:443/;token=...
  upstream: ""
  # For a gateway whose upstream's token expires. Its key "token" holds it, and may change while the gateway runs.
  upstreamToken: ""
  # Of type kubernetes.io/tls. Without it, clients connect in clear text.
  tls: ""

# The header that carries secrets.upstreamToken, unless it is a bearer token.
upstreamTokenHeader: ""

# Spark properties, as in the config file. A gateway takes only Sparkloom's own.
conf:
  spark.sparkloom.authentication: tokens

resources:
  requests: {cpu: "1", memory: 4Gi}

executors:
  instances: 2
  cores: 4
  memory: 2g
  # Models are held by Python, outside the JVM.
  memoryOverhead: 8g
  # For each executor, whose cores are divided among them. It needs an image that was built for GPUs.
  gpus: 0
  # Pods ask for VENDOR/gpu, and tolerate a taint of that name.
  gpuVendor: nvidia.com
  # The size of /dev/shm, which NCCL needs. What is used of it counts as the pod's memory.
  sharedMemory: 2Gi
  # Where NVIDIA's container runtime is not the nodes' default, as on k3s: nvidia
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 15002

# Leaves only the clients' port open to other pods.
networkPolicy:
  enabled: true
  # Who may also read /metrics, which names the tenants, and Spark's UI if it is on. A list of a policy's peers:
  #   - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  operators: []

# For the Prometheus Operator: a PodMonitor, and the rules in alerts.yml. Also list Prometheus in networkPolicy.operators.
prometheus:
  enabled: false
  # By which your Prometheus selects the two, such as release: kube-prometheus-stack
  labels: {}

# For a cloud's workload identity, which can stand in for the store's keys.
serviceAccountAnnotations: {}
# For all pods. Azure's workload identity needs azure.workload.identity/use: "true".
podLabels: {}

# Ends TLS before a server. A gateway does that itself.
nginxImage: nginx:1.28-alpine
