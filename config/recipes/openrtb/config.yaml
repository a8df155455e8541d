# OpenRTB 2 bid requests, and the log of a click tracker. The sample beside this file is simulated.
# Every element of imp counts as shown, so log only what you won, or see ../openrtb-wins.
name: openrtb
impressions:
  topic: bid-requests
  each: imp
  id: [id, imp.id] # imp.id is unique only within its request
  request_id: id
  time: ext.ts # a bid request has no time: use your logger's, or $timestamp on Kafka
  features: $
clicks:
  topic: ad-clicks
  id: [auction_id, auction_imp_id] # from the macros AUCTION_ID and AUCTION_IMP_ID
  request_id: auction_id
  time: ts
features:
  imp.tagid: category
  imp.banner.h: category
  imp.banner.pos: category # no `position`: a bid request has it before the ad is chosen
  imp.bidfloor: number
  site.domain: category
  site.cat: list
  device.devicetype: category
  device.geo.country: category
join:
  window: 1m # the simulated clicks are quick; `check` suggests one for yours
