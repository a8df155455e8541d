# The chance of a purchase after a click. Impressions and clicks are Snowplow's enriched events,
# converted to JSON by Snowbridge's spEnrichedToJson: see ../snowplow.
# Orders are your shop's own log: pass the clickId to the landing page, and keep it with the order.
# The sample beside this file is simulated.
name: purchases
impressions:
  topic: enriched-json
  where: {event_name: ad_impression}
  id: unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.impressionId
  time: derived_tstamp
  features: $
only_if:
  topic: enriched-json
  where: {event_name: ad_click}
  id: unstruct_event_com_snowplowanalytics_snowplow_ad_click_1.impressionId
  label_id: unstruct_event_com_snowplowanalytics_snowplow_ad_click_1.clickId
  time: derived_tstamp
  window: 1m
clicks: # the label
  topic: orders
  id: click_id # matched against only_if.label_id
  time: created_at
features:
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.bannerId: {explore: true}
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.campaignId: category
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.zoneId: category
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.cost: number
  geo_country: category # from the IP lookup enrichment
  contexts_nl_basjes_yauaa_context_1[0].deviceClass: category # from the YAUAA enrichment
join:
  window: 2m # from the impression. The simulated orders are quick; real ones take hours.
