# OpenRTB 2 bid requests, win notices and clicks. Only what you won is learnt.
# The sample beside this file is simulated.
name: openrtb-wins
impressions:
  topic: bid-requests
  each: imp
  id: [id, imp.id] # imp.id is unique only within its request
  request_id: id
  time: ext.ts # a bid request has no time: use your logger's, or $timestamp on Kafka
  features: $
only_if:
  topic: wins # the calls to your nurl. A win may never be shown: those to burl come closer.
  id: [auction_id, auction_imp_id] # put the macros AUCTION_ID and AUCTION_IMP_ID in that URL
  time: ts
  window: 30s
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
