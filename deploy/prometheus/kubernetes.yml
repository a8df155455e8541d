# For a Prometheus without the Operator: scrapes every pod under the job name that the alerts expect.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: stream-ftrl
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
        regex: stream-ftrl;metrics
        action: keep
      # An evicted pod stays listed, and would look down for ever.
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Failed|Succeeded
        action: drop
      # The alerts tell staging's model from production's by this.
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
