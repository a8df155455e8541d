# Short times, so that the dashboard fills within a minute.
name: demo
kafka:
  bootstrap.servers: kafka:19092
features:  # those of the simulated traffic
  field_00: category
  field_01: category
  field_02: {explore: true}  # stands for the ad
  field_03: category
  field_04: category
  field_05: category
  field_06: category
  field_07: category
  field_08: category
  field_09: category
  field_10: category
  field_11: category
  field_12: category
  field_13: category
  field_14: category
  field_15: category
  field_16: category
  field_17: category
  field_18: category
  field_19: category
  field_20: category
  field_21: category
join: {window: 20s, grace: 10s, idle_timeout: 5s}
sampling: {negative_rate: 0.25}
checkpoints: {interval: 1m}
weights: {interval: 5s}
metrics: {host: 0.0.0.0}
