# Snowplow's enriched events as JSON, with ad tracking. The sample beside this file is simulated.
# Enrich writes tab-separated text, which is not read. Convert it into a topic of its own, with
# Snowbridge's transformation spEnrichedToJson or one of Snowplow's Analytics SDKs.
name: snowplow
impressions:
  topic: enriched-json
  where: {event_name: ad_impression}
  id: unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.impressionId
  time: derived_tstamp # corrected for the device's clock
  features: $
clicks:
  topic: enriched-json
  where: {event_name: ad_click}
  id: unstruct_event_com_snowplowanalytics_snowplow_ad_click_1.impressionId
  time: derived_tstamp
features:
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.bannerId: {explore: true}
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.campaignId: category
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.zoneId: category
  unstruct_event_com_snowplowanalytics_snowplow_ad_impression_1.cost: number
  geo_country: category # from the IP lookup enrichment
  contexts_nl_basjes_yauaa_context_1[0].deviceClass: category # from the YAUAA enrichment
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
