# A feed logs one record for each slate that it serves. The app sends a beacon for each post that
# comes into view, and only those posts are learnt. The sample beside this file is simulated.
name: feed-viewability
impressions:
  topic: feed.slates
  each: items # one impression for each element
  id: [feed_id, items.post_id]
  request_id: feed_id
  time: served_at
  features: $
only_if:
  topic: feed.seen # one record for each post
  id: [feed, post]
  time: seen_at
  window: 30s # as long as people scroll one slate
clicks:
  topic: feed.clicks
  id: [feed, post] # matched part by part
  request_id: feed
  time: clicked_at
features:
  items.post_id: {explore: true}
  items.topic: category
  items.score: number
  items.$position: {kind: position} # the place in the list, from 0
  viewer.device: category
  viewer.country: category
  viewer.interests: {kind: list, separator: "|"}
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
