# Debezium's change events of two tables. The sample beside this file is simulated.
# If the JSON converter includes schemas, put `payload.` before each path.
name: debezium
impressions:
  topic: ads.public.impressions
  where: {op: c} # leaves out updates, deletes, and the tombstone that follows a delete
  id: after.id
  time: after.created_at # ts_ms is when the connector saw the change
  features: after
clicks:
  topic: ads.public.clicks
  where: {op: c}
  id: after.impression_id
  time: after.created_at
features:
  ad_id: {explore: true}
  topic: category
  device: category
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
