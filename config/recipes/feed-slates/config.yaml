# A feed logs one record for each slate that it serves. A click names the slate and the post.
# The sample beside this file is simulated.
name: feed
impressions:
  topic: feed.slates
  each: items # one impression for each element
  id: [feed_id, items.post_id]
  request_id: feed_id
  time: served_at
  features: $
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
