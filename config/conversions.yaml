# Slow conversions: exact labels after a day, and corrections after minutes. See docs/freshness.md.
name: conversions
kafka:
  bootstrap.servers: ${KAFKA_BOOTSTRAP_SERVERS:-localhost:9092}
impressions:
  topic: ad-clicks      # what may convert. Keep it, and the conversions, for three days or more.
clicks:
  topic: conversions    # each names its ad click in impression_id
features:               # put yours here: `stream-ftrl check --draft` lists them
  campaign_id: category
  user.country: category
join:
  window: 24h
fresh:
  enabled: true
  window: 10m
  grace: 1m
