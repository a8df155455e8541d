# Only `critical` pages. Each process works out what is wrong with it, as `stream_ftrl_health`, so
# one fault gives one page with its reason. alertmanager.yml silences what follows from that fault.
# A healthy trainer lags by a whole window plus grace, so nothing here looks at consumer lag.
groups:
  - name: stream-ftrl
    rules:
      - record: model:stream_ftrl_health:max
        expr: |
          max by (namespace, model, reason, meaning) (stream_ftrl_health)

      # One that dies at every start, or again and again before its checkpoint, is no trainer.
      - record: model:stream_ftrl_trainer:group
        expr: |
          group by (namespace, model) (
            stream_ftrl_info{role=~"run|train"}
            unless on (namespace, instance) stream_ftrl_health_duration_seconds{reason="starting"} < 60
            unless on (namespace, instance) (
              changes(process_start_time_seconds[30m]) >= 3
              and on (namespace, instance) changes(stream_ftrl_snapshot_version{kind="checkpoint"}[30m]) == 0
            )
          )

      # Each worker counts the whole topic's clicks as due, and covers those of its own impressions.
      - record: model:stream_ftrl_click_coverage:ratio15m
        expr: |
          sum by (namespace, model) (rate(stream_ftrl_clicks_covered_total[15m]))
          / (max by (namespace, model) (rate(stream_ftrl_clicks_due_total[15m])) > 0)

      # Pages. `keep_firing_for` lets a restart pass without a second one.

      - alert: StreamFtrlGateShut
        expr: |
          model:stream_ftrl_health:max{reason=~"unmatched_clicks|malformed_clicks|slow_clicks|late_clicks|late_impressions|same_inputs|leak|no_features|not_finite"}
        for: 2m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: &from_health
          summary: "{{ $labels.model }}: {{ $labels.meaning }}."
          description: "`stream-ftrl status` gives the details, and the commands to run."
          runbook: "docs/health.md#{{ $labels.reason }}"

      # Surprising labels go out after weights.gate.max_hold, so `for` must stay well below that.
      - alert: StreamFtrlLabelShift
        expr: |
          model:stream_ftrl_health:max{reason="label_shift"}
        for: 3m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlHoldingForClicks
        expr: |
          model:stream_ftrl_health:max{reason=~"input_stopped|stalled"}
        for: 2m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      # A worker that is stuck or cut off says so itself.
      - alert: StreamFtrlWorkersGone
        expr: |
          model:stream_ftrl_health:max{reason="no_workers"}
          unless on (namespace, model)
          stream_ftrl_health{reason=~"disconnected|stuck"}
        for: 5m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      # A closed shop has no impressions either. But its servers get no requests.
      - alert: StreamFtrlImpressionsLost
        expr: |
          model:stream_ftrl_health:max{reason="no_traffic"}
          and on (namespace, model)
          sum by (namespace, model) (rate(stream_ftrl_serve_events_total[5m])) > 10
        for: 5m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlConfirmationsLost
        expr: |
          model:stream_ftrl_health:max{reason="confirmations_lost"}
        for: 10m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlWorseThanConstant
        expr: |
          model:stream_ftrl_health:max{reason="worse_than_constant"}
        for: 30m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlDisconnected
        expr: |
          model:stream_ftrl_health:max{reason="disconnected"}
        for: 5m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlStuck
        expr: |
          model:stream_ftrl_health:max{reason="stuck"}
        for: 1m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlStaleCheckpoint
        expr: |
          model:stream_ftrl_health:max{reason="stale_checkpoint"}
        for: 5m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      - alert: StreamFtrlRetentionClose
        expr: |
          model:stream_ftrl_health:max{reason="retention"}
        for: 10m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations: *from_health

      # A pod that is gone is no target, so `up` says nothing of it. A model of which nothing is
      # left may have been retired: it is forgotten after an hour.
      - alert: StreamFtrlTrainerGone
        expr: |
          (
            group by (namespace, model) (last_over_time(stream_ftrl_info{role=~"run|train"}[1h]))
            or group by (namespace, model) (last_over_time(stream_ftrl_info{role=~"run|train"}[7d]))
            and on (namespace, model) (stream_ftrl_serve_version or stream_ftrl_info)
          ) unless model:stream_ftrl_trainer:group
          or on (namespace) (
            group by (namespace) (up{job="stream-ftrl"})
            unless on (namespace) model:stream_ftrl_trainer:group
          )
          or on () absent(up{job="stream-ftrl"})
        for: 5m
        labels: {severity: critical, reason: no_trainer}
        annotations:
          summary: >-
            {{ or $labels.model $labels.namespace "stream-ftrl" }}: no trainer is running, and
            scorers keep their version.
          runbook: docs/health.md#no_trainer

      - alert: StreamFtrlServersGone
        expr: |
          group by (namespace, model) (last_over_time(stream_ftrl_serve_version[1h]))
          unless on (namespace, model) stream_ftrl_serve_version
        for: 5m
        labels: {severity: critical, reason: no_server}
        annotations:
          summary: >-
            {{ $labels.model }}: no server is left.
          runbook: docs/operations.md#streamftrlserversgone

      # Warnings.

      - alert: StreamFtrlClicksLost
        expr: |
          model:stream_ftrl_health:max{reason="outage"}
        for: 0m
        labels: {severity: warning}
        annotations: *from_health

      - alert: StreamFtrlStaleWeights
        expr: |
          model:stream_ftrl_health:max{reason=~"frozen|worse|too_few_clicks|input_silent|no_traffic|no_examples"}
        for: 30m
        labels: {severity: warning}
        annotations: *from_health

      - alert: StreamFtrlSkipping
        expr: |
          model:stream_ftrl_health:max{reason="skipping"}
        for: 30m
        labels: {severity: warning}
        annotations: *from_health

      - alert: StreamFtrlFallingBehind
        expr: |
          model:stream_ftrl_health:max{reason="behind"}
          and on (namespace, model)
          (stream_ftrl_delay_seconds > 900 and deriv(stream_ftrl_delay_seconds[15m]) > -0.1)
        for: 15m
        labels: {severity: warning}
        annotations: *from_health

      - alert: StreamFtrlDown
        expr: |
          up{job="stream-ftrl"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/operations.md#streamftrldown

      - alert: StreamFtrlCoverageFalling
        expr: |
          model:stream_ftrl_click_coverage:ratio15m
          < clamp_min(0.8 * avg_over_time(model:stream_ftrl_click_coverage:ratio15m[1d]), 0.1)
        for: 15m
        labels: {severity: warning, reason: unmatched_clicks}
        annotations:
          summary: >-
            {{ $labels.model }}: fewer clicks than usual find their impression.
          runbook: docs/operations.md#streamftrlcoveragefalling

      - alert: StreamFtrlLateRecords
        expr: |
          sum by (namespace, model) (rate(stream_ftrl_impressions_total{outcome=~"late|early"}[15m]))
          / sum by (namespace, model) (rate(stream_ftrl_impressions_total[15m])) > 0.01
          or sum by (namespace, model) (rate(stream_ftrl_clicks_total{outcome="late"}[15m]))
          / sum by (namespace, model) (rate(stream_ftrl_clicks_total{outcome=~"matched|late"}[15m])) > 0.1
          or sum by (namespace, model) (rate(stream_ftrl_confirmations_total{outcome="late"}[15m]))
          / sum by (namespace, model) (rate(stream_ftrl_confirmations_total{outcome=~"matched|late"}[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: over 1% of impressions, or 10% of clicks or confirmations, come too late.
          runbook: docs/operations.md#streamftrllaterecords

      - alert: StreamFtrlRecordsAfterQuiet
        expr: |
          sum by (namespace, model) (increase(stream_ftrl_after_quiet_total[15m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: records came after their partition was taken to be idle, so labels may be wrong.
          runbook: docs/operations.md#streamftrlrecordsafterquiet

      - alert: StreamFtrlMalformedRecords
        expr: |
          sum by (namespace, model) (rate(stream_ftrl_malformed_total[15m]))
          / sum by (namespace, model) (rate(stream_ftrl_impressions_total[15m])) > 0.001
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: over 0.1% of records are malformed.
          runbook: docs/operations.md#streamftrlmalformedrecords

      - alert: StreamFtrlFeatureMissing
        expr: |
          stream_ftrl_feature_missing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: a listed feature or slice never occurs, or has stopped occurring.
          runbook: docs/operations.md#streamftrlfeaturemissing

      - alert: StreamFtrlCalibrationOff
        expr: |
          (stream_ftrl_calibration_ratio < 0.85 or stream_ftrl_calibration_ratio > 1.15)
          and stream_ftrl_evaluated_clicks >= 500
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: the served version's predicted clicks differ from observed ones by over 15%.
          runbook: docs/operations.md#streamftrlcalibrationoff

      - alert: StreamFtrlSliceMiscalibrated
        expr: |
          abs(ln(stream_ftrl_slice_calibration_ratio)) > 0.26 and stream_ftrl_slice_clicks > 200
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: the served version's predicted clicks for a slice are far from its observed clicks.
          runbook: docs/operations.md#streamftrlslicemiscalibrated

      - alert: StreamFtrlSplitBroken
        expr: |
          stream_ftrl_experiment_split_broken == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: the sizes of an experiment's arms do not fit their shares, so it gives no verdict.
          runbook: docs/operations.md#streamftrlsplitbroken

      - alert: StreamFtrlServerErrors
        expr: |
          sum by (namespace, model) (rate(stream_ftrl_serve_requests_total{code!="200"}[10m]))
          / sum by (namespace, model) (rate(stream_ftrl_serve_requests_total[10m])) > 0.01
          or
          sum by (namespace, model) (rate(stream_ftrl_serve_events_total{outcome="malformed"}[10m]))
          / sum by (namespace, model) (rate(stream_ftrl_serve_events_total[10m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: over 1% of requests or candidates get no prediction.
          runbook: docs/operations.md#streamftrlservererrors

      # Servers are also compared with each other, since a weights file has no trainer.
      - alert: StreamFtrlServerBehind
        expr: |
          min by (namespace, model) (stream_ftrl_serve_version)
          < max by (namespace, model) (
            stream_ftrl_snapshot_version{kind="weights"} offset 5m or stream_ftrl_serve_version offset 5m
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }}: a server has stopped following the weights.
          runbook: docs/operations.md#streamftrlserverbehind

      - alert: StreamFtrlMemoryNearBudget
        expr: |
          stream_ftrl_model_bytes / stream_ftrl_model_budget_bytes > 0.75
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.model }}: the model is near its memory budget, where it evicts features.
          runbook: docs/operations.md#streamftrlmemorynearbudget

      # StreamFtrlLabelShift pages for this. Here is the slice's name.
      - alert: StreamFtrlSliceShifted
        expr: |
          stream_ftrl_slice_shifted == 1
        for: 3m
        labels: {severity: info, reason: label_shift}
        annotations:
          summary: "{{ $labels.model }}: the click rate of {{ $labels.field }} = {{ $labels.value }} has jumped."
          runbook: docs/health.md#label_shift
