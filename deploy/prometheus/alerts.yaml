# A healthy trainer lags by a whole window plus grace, so nothing here looks at consumer lag.
groups:
  - name: stream-ftrl
    rules:
      # Each worker counts the whole topic's clicks as due, and covers those of its own impressions.
      - record: model:stream_ftrl_click_coverage:ratio15m
        expr: |
          sum by (model) (rate(stream_ftrl_clicks_covered_total[15m]))
          / (max by (model) (rate(stream_ftrl_clicks_due_total[15m])) > 0)

      - alert: StreamFtrlDown
        expr: |
          up{job="stream-ftrl"} == 0 or absent(up{job="stream-ftrl"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A stream-ftrl process cannot be scraped.
          runbook: docs/operations.md#streamftrldown

      # A pod that is gone is no target, so `up` says nothing of it. A model of which nothing is
      # left may have been retired: while another trainer runs, it is forgotten after an hour.
      - alert: StreamFtrlTrainerGone
        expr: |
          (
            group by (model) (last_over_time(stream_ftrl_info{role=~"run|train"}[1h]))
            or group by (model) (last_over_time(stream_ftrl_info{role=~"run|train"}[7d]))
            and on (model) (stream_ftrl_serve_version or stream_ftrl_info{role="join"})
          ) unless on (model) stream_ftrl_info{role=~"run|train"}
          or on () (absent(stream_ftrl_info{role=~"run|train"}) and on () up{job="stream-ftrl"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model has no trainer.
          runbook: docs/operations.md#streamftrltrainergone

      - alert: StreamFtrlServersGone
        expr: |
          group by (model) (last_over_time(stream_ftrl_serve_version[1h]))
          unless on (model) stream_ftrl_serve_version
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model that was served in the last hour has no server.
          runbook: docs/operations.md#streamftrlserversgone

      - alert: StreamFtrlDisconnected
        expr: |
          stream_ftrl_state{state="disconnected"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Kafka or the Schema Registry does not answer.
          runbook: docs/operations.md#streamftrldisconnected

      - alert: StreamFtrlFallingBehind
        expr: |
          stream_ftrl_delay_seconds > 900
          and deriv(stream_ftrl_delay_seconds[15m]) > -0.1
          unless ignoring (state) stream_ftrl_state{state=~"holding|disconnected"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Learning is over 15 minutes behind window plus grace, and is not catching up.
          runbook: docs/operations.md#streamftrlfallingbehind

      - alert: StreamFtrlHoldingForClicks
        expr: |
          stream_ftrl_state{state="holding"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A busy input has stopped, so nothing is learnt.
          runbook: docs/operations.md#streamftrlholdingforclicks

      # Most bids lose, so a low share confirmed is no fault. A click shows that an impression was
      # seen. With label_id no click can show that, so there is also the test that none is confirmed.
      - alert: StreamFtrlConfirmationsLost
        expr: |
          sum by (model) (increase(stream_ftrl_clicked_unconfirmed_total[30m])) > 20
          > 0.05 * (
            sum by (model) (increase(stream_ftrl_clicked_unconfirmed_total[30m]))
            + sum by (model) (increase(stream_ftrl_impressions_total{outcome="positive"}[30m]))
          )
          or
          sum by (model) (increase(stream_ftrl_impressions_total{outcome="unconfirmed"}[30m])) > 20000
          unless sum by (model) (
            increase(stream_ftrl_impressions_total{outcome=~"positive|negative|sampled_out"}[30m])
          ) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of clicked impressions lack their confirmation, or none is confirmed.
          runbook: docs/operations.md#streamftrlconfirmationslost

      - alert: StreamFtrlLateRecords
        expr: |
          sum by (model) (rate(stream_ftrl_impressions_total{outcome=~"late|early|skipped"}[15m]))
          / sum by (model) (rate(stream_ftrl_impressions_total[15m])) > 0.01
          or sum by (model) (rate(stream_ftrl_clicks_total{outcome="late"}[15m]))
          / sum by (model) (rate(stream_ftrl_clicks_total{outcome=~"matched|late"}[15m])) > 0.1
          or sum by (model) (rate(stream_ftrl_confirmations_total{outcome="late"}[15m]))
          / sum by (model) (rate(stream_ftrl_confirmations_total{outcome=~"matched|late"}[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of impressions, or 10% of clicks or confirmations, come too late.
          runbook: docs/operations.md#streamftrllaterecords

      - alert: StreamFtrlRecordsAfterQuiet
        expr: |
          sum by (model) (increase(stream_ftrl_after_quiet_total[15m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: Records came after their partition was taken to be idle, so labels may be wrong.
          runbook: docs/operations.md#streamftrlrecordsafterquiet

      - alert: StreamFtrlMalformedRecords
        expr: |
          sum by (model) (rate(stream_ftrl_malformed_total[15m]))
          / sum by (model) (rate(stream_ftrl_impressions_total[15m])) > 0.001
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 0.1% of records are malformed.
          runbook: docs/operations.md#streamftrlmalformedrecords

      - alert: StreamFtrlFeatureMissing
        expr: |
          stream_ftrl_feature_missing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A listed feature or slice never occurs, or has stopped occurring.
          runbook: docs/operations.md#streamftrlfeaturemissing

      - alert: StreamFtrlSkipping
        expr: |
          stream_ftrl_state{state="skipping"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Live traffic falls in a skip, so nothing is learnt.
          runbook: docs/operations.md#streamftrlskipping

      - alert: StreamFtrlCoverageFalling
        expr: |
          model:stream_ftrl_click_coverage:ratio15m
          < clamp_min(0.8 * avg_over_time(model:stream_ftrl_click_coverage:ratio15m[1d]), 0.1)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Fewer clicks than usual find their impression.
          runbook: docs/operations.md#streamftrlcoveragefalling

      - alert: StreamFtrlCalibrationOff
        expr: |
          (stream_ftrl_calibration_ratio < 0.85 or stream_ftrl_calibration_ratio > 1.15)
          and stream_ftrl_evaluated_clicks >= 500
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The served version's predicted clicks differ from observed ones by over 15%.
          runbook: docs/operations.md#streamftrlcalibrationoff

      - alert: StreamFtrlWorseThanConstant
        expr: |
          stream_ftrl_normalized_entropy > 1 and stream_ftrl_evaluated_clicks >= 500
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The model predicts worse than the constant click rate.
          runbook: docs/operations.md#streamftrlworsethanconstant

      # Surprising labels go out after weights.gate.max_hold, so `for` must stay well below that.
      - alert: StreamFtrlGateShut
        expr: |
          sum by (model) (stream_ftrl_gate_shut) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The gate holds new weights back.
          description: >-
            If the reason is label_shift, they go out after weights.gate.max_hold (1h by default).
            If the change is real, as in a sale, `snapshots accept` lets it through now.
            If it is bots, run `snapshots freeze`, stop the cause, and roll back with a skip.
          runbook: docs/operations.md#streamftrlgateshut

      - alert: StreamFtrlStaleCheckpoint
        expr: |
          stream_ftrl_snapshot_age_seconds{kind="checkpoint"} > 3 * stream_ftrl_snapshot_interval_seconds + 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Checkpoints are not being written.
          runbook: docs/operations.md#streamftrlstalecheckpoint

      - alert: StreamFtrlStaleWeights
        expr: |
          stream_ftrl_snapshot_age_seconds{kind="weights"} > 3 * stream_ftrl_snapshot_interval_seconds + 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The served weights are old.
          runbook: docs/operations.md#streamftrlstaleweights

      - alert: StreamFtrlRetentionClose
        expr: |
          stream_ftrl_retention_headroom_seconds < 3600
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Within an hour, retention could delete records that have not been learnt.
          runbook: docs/operations.md#streamftrlretentionclose

      - alert: StreamFtrlMemoryNearBudget
        expr: |
          stream_ftrl_model_bytes / stream_ftrl_model_budget_bytes > 0.75
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The model is near its memory budget, where it evicts features.
          runbook: docs/operations.md#streamftrlmemorynearbudget

      - alert: StreamFtrlSliceMiscalibrated
        expr: |
          abs(ln(stream_ftrl_slice_calibration_ratio)) > 0.26 and stream_ftrl_slice_clicks > 200
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The served version's predicted clicks for a slice are far from its observed clicks.
          runbook: docs/operations.md#streamftrlslicemiscalibrated

      - alert: StreamFtrlSliceShifted
        expr: |
          stream_ftrl_slice_shifted == 1
        labels: {severity: critical}
        annotations:
          summary: A slice's click rate has jumped, as in a flash sale or a flood of bots.
          description: >-
            It is held for at most weights.gate.max_hold (1h by default), and then served as learnt.
            If the change is real, `snapshots accept` lets it through now.
            If it is bots, run `snapshots freeze`, stop the cause, and roll back with a skip.
          runbook: docs/operations.md#streamftrlsliceshifted

      - alert: StreamFtrlSplitBroken
        expr: |
          stream_ftrl_experiment_split_broken == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The sizes of an experiment's arms do not fit their shares, so it gives no verdict.
          runbook: docs/operations.md#streamftrlsplitbroken

      - alert: StreamFtrlServerErrors
        expr: |
          sum by (model) (rate(stream_ftrl_serve_requests_total{code!="200"}[10m]))
          / sum by (model) (rate(stream_ftrl_serve_requests_total[10m])) > 0.01
          or
          sum by (model) (rate(stream_ftrl_serve_events_total{outcome="malformed"}[10m]))
          / sum by (model) (rate(stream_ftrl_serve_events_total[10m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests or candidates get no prediction.
          runbook: docs/operations.md#streamftrlservererrors

      # Servers are also compared with each other, since a weights file has no trainer.
      - alert: StreamFtrlServerBehind
        expr: |
          min by (model) (stream_ftrl_serve_version)
          < max by (model) (
            stream_ftrl_snapshot_version{kind="weights"} offset 5m or stream_ftrl_serve_version offset 5m
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A server has stopped following the weights.
          runbook: docs/operations.md#streamftrlserverbehind
