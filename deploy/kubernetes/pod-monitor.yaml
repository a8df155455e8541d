# For the Prometheus Operator: scrapes every pod under the job name that the alerts expect.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stream-ftrl
  labels:
    release: kube-prometheus-stack  # the Helm release of your Prometheus, which ignores any other
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: stream-ftrl}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
