global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: stream-ftrl
    static_configs:
      - targets: ["trainer:8000", "server:8080"]
