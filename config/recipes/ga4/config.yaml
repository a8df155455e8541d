# Rows of GA4's BigQuery export as JSON. The sample beside this file is simulated.
# GA4 has no id for one showing of a list, so send your own parameter, here list_view_id.
name: ga4
impressions:
  topic: ga4
  where: {event_name: view_item_list}
  each: items
  id: ["event_params[key=list_view_id].value.string_value", items.item_id]
  request_id: event_params[key=list_view_id].value.string_value
  time: event_timestamp # microseconds
  features: $
clicks:
  topic: ga4
  where: {event_name: select_item}
  id: ["event_params[key=list_view_id].value.string_value", "items[0].item_id"]
  request_id: event_params[key=list_view_id].value.string_value
  time: event_timestamp
features:
  items.item_id: {explore: true}
  items.item_category: category
  items.price: number
  items.item_list_index: {kind: position}
  event_params[key=page_location].value.string_value: category
  device.category: category
  geo.country: category
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
