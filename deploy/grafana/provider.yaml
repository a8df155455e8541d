apiVersion: 1
providers:
  - {name: stream-ftrl, type: file, options: {path: /etc/dashboards}}
