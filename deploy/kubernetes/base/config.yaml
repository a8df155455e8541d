name: clicks
kafka:  # the variables come from the Secret stream-ftrl-kafka
  bootstrap.servers: ${KAFKA_BOOTSTRAP_SERVERS}
  security.protocol: SASL_SSL
  sasl.mechanism: SCRAM-SHA-512
  sasl.username: ${KAFKA_USERNAME}
  sasl.password: ${KAFKA_PASSWORD}
features:  # put yours here: `stream-ftrl check --draft` lists them
  item_id: {explore: true}  # /v1/choose gives new items a chance
  user.country: category
  position: {kind: position}
sampling: {negative_rate: 0.1}
model: {memory_budget: 1GiB}
metrics: {host: 0.0.0.0}
logs: {format: json}
