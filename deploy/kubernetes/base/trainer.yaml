apiVersion: apps/v1
kind: Deployment
metadata:
  name: stream-ftrl-trainer
spec:
  # Two trainers of one name would fence each other in turn, for ever.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: stream-ftrl, app.kubernetes.io/component: trainer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stream-ftrl, app.kubernetes.io/component: trainer}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 120  # for the last checkpoint
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stream-ftrl
          image: stream-ftrl
          args: [run, -c, /etc/stream-ftrl/config.yaml]
          envFrom:
            - secretRef: {name: stream-ftrl-kafka}
          ports:
            - {name: metrics, containerPort: 8000}
          # /healthz fails only for a loop that is stuck: not while restoring, holding or cut off.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/stream-ftrl, readOnly: true}
            - {name: kernels, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: stream-ftrl}}
        - {name: kernels, emptyDir: {sizeLimit: 256Mi}}
