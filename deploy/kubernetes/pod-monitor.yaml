# For the Prometheus Operator: scrapes every pod under the job name that the alerts expect.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stream-ftrl
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: stream-ftrl}
  podMetricsEndpoints:
    - port: metrics
