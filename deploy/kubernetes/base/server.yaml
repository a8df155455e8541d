apiVersion: apps/v1
kind: Deployment
metadata:
  name: stream-ftrl-server
spec:
  replicas: 2
  strategy: {type: RollingUpdate}
  selector:
    matchLabels: {app.kubernetes.io/name: stream-ftrl, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stream-ftrl, app.kubernetes.io/component: server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stream-ftrl
          image: stream-ftrl
          # For /v1/choose to weigh bids, add: --score, "bid * clicks". For several models, add their
          # settings to the ConfigMap, and give a --model NAME=FILE for each in place of -c.
          args: [serve, -c, /etc/stream-ftrl/config.yaml, --host, 0.0.0.0]
          envFrom:
            - secretRef: {name: stream-ftrl-kafka}
          env:
            - name: STREAM_FTRL_TOKEN
              valueFrom:
                secretKeyRef: {name: stream-ftrl-kafka, key: STREAM_FTRL_TOKEN}
          ports:
            - {name: metrics, containerPort: 8080}
          lifecycle:
            preStop:  # until the Service has stopped sending requests
              exec: {command: [sleep, "5"]}
          # The port opens once the first weights are published, which can take a backfill.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/stream-ftrl, readOnly: true}
            - {name: kernels, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: stream-ftrl}}
        - {name: kernels, emptyDir: {sizeLimit: 2Gi}}  # with --workers, the weights too
---
apiVersion: v1
kind: Service
metadata:
  name: stream-ftrl
spec:
  selector: {app.kubernetes.io/name: stream-ftrl, app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 8080}
