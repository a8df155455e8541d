# Snowplow's enriched events as JSON, with ad tracking. The sample beside this file is simulated.
# The tab-separated form of the enriched stream is not read.
name: snowplow
impressions:
  topic: enriched
  where: {event_name: ad_impression}
  id: unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.impressionId
  time: derived_tstamp # corrected for the device's clock
  features: $
clicks:
  topic: enriched
  where: {event_name: ad_click}
  id: unstruct_event_com_snowplowanalytics_snowplow_ad_click_1.impressionId
  time: derived_tstamp
features:
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.bannerId: {explore: true}
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.campaignId: category
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.zoneId: category
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.cost: number
  geo_country: category
  dvce_type: category
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
