# Four relays that split the keys, for Kubernetes 1.28 or later. The image and the secret are those of
# kubernetes.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: walpost
spec:
  # The same as the count in WALPOST_SHARD. docs/operations.md says how to change it.
  replicas: 4
  serviceName: walpost
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: walpost}
  template:
    metadata:
      labels: {app: walpost}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # Longer than WALPOST_DRAIN_TIMEOUT.
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: walpost}
      containers:
        - name: walpost
          image: walpost:0.1.0
          env:
            - name: WALPOST_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: walpost, key: database-url}
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: WALPOST_SHARD, value: "$(POD_INDEX)/4"}
            - {name: WALPOST_KAFKA_BOOTSTRAP_SERVERS, value: "kafka:9092"}
            - {name: WALPOST_HTTP_ADDR, value: "0.0.0.0:9464"}
            - {name: WALPOST_LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          # No memory limit: parking a huge row takes several times its size for a moment.
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: walpost
spec:
  clusterIP: None
  selector: {app: walpost}
  ports:
    - {name: metrics, port: 9464}
