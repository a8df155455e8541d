# Give the two receivers your pager and your chat. Or copy `inhibit_rules` to your own Alertmanager.
route:
  receiver: chat
  group_by: [alertname, namespace] # so a broker that is down for all models gives one page
  routes:
    - matchers: [severity="critical"]
      receiver: pager
receivers:
  - name: pager
  - name: chat

inhibit_rules:
  # A model's warnings mostly follow from its page. Those about its callers do not.
  - source_matchers: [alertname=~"StreamFtrl.+", severity="critical"]
    target_matchers:
      - alertname=~"StreamFtrl.+"
      - severity="warning"
      - alertname!~"StreamFtrl(ServerErrors|SplitBroken)"
    equal: [namespace, model]

  # Wrong labels also look like a jump, or like a bad model.
  - source_matchers: [alertname="StreamFtrlGateShut"]
    target_matchers: [alertname=~"StreamFtrl(LabelShift|SliceShifted|WorseThanConstant)"]
    equal: [namespace, model]

  # Without Kafka, inputs fall silent and nothing is written.
  - source_matchers: [alertname="StreamFtrlDisconnected"]
    target_matchers:
      - alertname=~"StreamFtrl(HoldingForClicks|WorkersGone|ImpressionsLost|StaleCheckpoint)"
    equal: [namespace, model]

  # A target that is down has no label `model`.
  - source_matchers: [alertname=~"StreamFtrl(Trainer|Servers|Workers)Gone"]
    target_matchers: [alertname="StreamFtrlDown"]
    equal: [namespace]
