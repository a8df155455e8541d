# Segment's calls, all on one topic. The sample beside this file is simulated.
# Segment has no id that ties a click to a view, so send your own as a property of both.
name: segment
impressions:
  topic: segment
  where: {type: track, event: Promotion Viewed}
  id: properties.impression_id
  time: timestamp
  features: $
clicks:
  topic: segment
  where: {type: track, event: Promotion Clicked}
  id: properties.impression_id
  time: timestamp
features:
  properties.promotion_id: {explore: true}
  properties.name: category
  properties.position: {kind: position}
  context.locale: category
  context.page.path: category # from Analytics.js. An app's library sends context.device.type instead.
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
