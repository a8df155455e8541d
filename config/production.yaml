# A starting point for a deployment. docs/settings.md lists every key and its default.
name: feed-ranker  # one writer for each name; its topics are feed-ranker.checkpoints and .weights

kafka:  # any librdkafka property; none of these is logged or stored
  bootstrap.servers: ${KAFKA_BOOTSTRAP_SERVERS}
  security.protocol: SASL_SSL
  sasl.mechanism: SCRAM-SHA-512
  sasl.username: ${KAFKA_USERNAME}
  sasl.password: ${KAFKA_PASSWORD}

impressions:
  topic: feed.impressions
  id: impression_id       # or $key
  time: timestamp         # or $timestamp
  request_id: request_id  # impressions of one request are sampled together
  features: features
clicks:
  topic: feed.clicks

# Name only what the ad server has when it scores. A field filled in later would leak the label.
features:
  item_id: {explore: true}    # /v1/choose gives new items a chance
  user.country: category
  position: {kind: position}  # learnt from; scorers fill in the first place
  price: number
  user.age: number
  tags: {kind: list, max_items: 20}
  item_by_country: {kind: cross, of: [item_id, user.country]}

join:
  window: 10m  # `stream-ftrl check` suggests one from your click delays
  grace: 5m    # `check` suggests this too; learning runs window + grace behind the clock
fresh:
  enabled: true  # corrections from early clicks reach the ad server within a minute
  window: 30s
sampling:
  negative_rate: 0.1

model:
  admission:
    kind: bloom       # a feature enters at its third sighting
  memory_budget: 1GiB # give the process three times this, and 1 GiB more
  expiry: 30d

checkpoints:
  interval: 5m
  keep: {recent: 3, hourly: 6, daily: 3}  # what `snapshots rollback` can go back to
weights:
  interval: 10s
  encoding: q2.13

dead_letters:
  topic: feed-ranker.dead-letters
metrics:
  host: 0.0.0.0
  port: 8000
logs:
  format: json
