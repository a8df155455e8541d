# CloudEvents 1.0 in structured mode, all on one topic. The sample beside this file is simulated.
# Binary mode keeps the attributes in Kafka headers, which are not read.
name: cloudevents
impressions:
  topic: ad-events
  where: {type: com.example.ad.shown}
  id: subject # `id` names the event itself, so a click has another
  time: time
  features: data
clicks:
  topic: ad-events
  where: {type: com.example.ad.clicked}
  id: subject
  time: time
features:
  ad: {explore: true}
  topic: category
  device: category
  visitor_age: number
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
