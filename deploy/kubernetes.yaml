# A leader and a hot standby. Build the image from the Dockerfile, and create the secret first:
#   kubectl create secret generic walpost --from-literal=database-url=postgres://...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: walpost
spec:
  replicas: 2
  selector:
    matchLabels: {app: walpost}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: walpost
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: walpost}
