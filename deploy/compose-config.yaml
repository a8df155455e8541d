# Short times, so that the dashboard fills within a minute.
name: demo
kafka:
  bootstrap.servers: kafka:19092
features:
  "*": category
join: {window: 20s, grace: 10s, idle_timeout: 5s}
sampling: {negative_rate: 0.25}
checkpoints: {interval: 1m}
weights: {interval: 5s}
metrics: {host: 0.0.0.0}
