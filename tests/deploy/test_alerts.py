"""Each alert fires on one set of series and is silent on a close one, as `promtool` judges."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.serving.http.metrics import ServerMetrics

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/prometheus/alerts.yaml"
[GROUP] = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"] if "alert" in rule}
KEPT = 'impressions_total{outcome="negative"}'
CLICKED = 'impressions_total{outcome="positive"}'
UNCONFIRMED = 'impressions_total{outcome="unconfirmed"}'
TRAINER, OTHER_TRAINER = 'info{role="run"}', 'info{role="run",model="other"}'

# The labels of the alert, and series as (name, values when it fires, values when it is silent).
CASES = {
    "Down": ({"job": "stream-ftrl"}, [("up", "0x120", "1x120")]),
    "TrainerGone": (
        {},
        [("up", "1x120", "1x120"), (TRAINER, "1x110 stale", "1x110 stale _ 1x8")],
    ),
    "TrainerGone: for long, and still served": (
        {},
        [
            (OTHER_TRAINER, "1x120", "1x120"),
            (TRAINER, "1x10 stale", "1x10 stale"),
            ("serve_version", "9x120", "9x10 stale"),
        ],
    ),
    "TrainerGone: only workers": (
        {},
        [
            (OTHER_TRAINER, "1x120", "1x120"),
            ('info{role="join"}', "1x120", "1x120"),
            ('info{role="train"}', "1x10 stale", "stale"),  # or they feed another model
        ],
    ),
    "TrainerGone: never started": (
        {"model": ""},
        [
            ("up", "1x120", "1x120"),
            ("serve_version", "9x120", "9x120"),
            (OTHER_TRAINER, "stale", "1x120"),
        ],
    ),
    "ServersGone": (
        {},
        [
            ('serve_version{instance="a"}', "9x110 stale", "9x110 stale"),
            ('serve_version{instance="b"}', "9x110 stale", "9x120"),
        ],
    ),
    "ServerBehind: under another name than the trainer's": (
        {},
        [
            ('serve_version{instance="a"}', "9x120", "0+1x120"),
            ('serve_version{instance="b"}', "1+1x120", "1+1x120"),
        ],
    ),
    "Disconnected": (
        {"state": "disconnected"},
        [('state{state="disconnected"}', "1x120", "0x117 1x3")],
    ),
    "FallingBehind": ({}, [("delay_seconds", "1000+10x120", "90000-300x120")]),
    "HoldingForClicks": ({"state": "holding"}, [('state{state="holding"}', "1x120", "0x120")]),
    # In each silent case, 99% of the bids lose.
    "ConfirmationsLost": (
        {},
        [
            (UNCONFIRMED, "0+99000x120", "0+99000x120"),
            (KEPT, "0+900x120", "0+900x120"),
            (CLICKED, "0+100x120", "0+100x120"),
            ("clicked_unconfirmed_total", "0+8x120", "0+3x120"),
        ],
    ),
    "ConfirmationsLost: stopped, with label_id": (
        {},
        [
            (UNCONFIRMED, "0+99000x120", "0+99000x120"),
            (KEPT, "0+1000x60 60000x59", "0+1000x120"),
            (CLICKED, "0x120", "0x120"),
            ("clicked_unconfirmed_total", "0x120", "0x120"),
        ],
    ),
    "ConfirmationsLost: stopped, or too few to tell": (
        {},
        [
            (UNCONFIRMED, "0+100x120", "0+100x120"),
            (CLICKED, "0x120", "0x120"),
            ("clicked_unconfirmed_total", "0+2x120", "0x95 3x24"),
        ],
    ),
    "LateRecords: confirmations": (
        {},
        [
            ('confirmations_total{outcome="matched"}', "0+100x120", "0+100x120"),
            ('confirmations_total{outcome="late"}', "0+20x120", "0+5x120"),
        ],
    ),
    "LateRecords": (
        {},
        [
            (KEPT, "0+1000x120", "0+1000x120"),
            ('impressions_total{outcome="late"}', "0+20x120", "0+5x120"),
        ],
    ),
    "RecordsAfterQuiet": ({}, [("after_quiet_total", "0x110 3x10", "3x120")]),
    "MalformedRecords": (
        {},
        [(KEPT, "0+10000x120", "0+10000x120"), ("malformed_total", "0+20x120", "0+5x120")],
    ),
    "CoverageFalling": (
        {},
        [
            ("clicks_due_total", "0+100x120", "0+100x120"),
            ("clicks_covered_total", "0+90x85 7690+40x35", "0+60x120"),
        ],
    ),
    "CalibrationOff": (
        {},
        [("calibration_ratio", "1.3x120", "1.3x120"), ("evaluated_clicks", "900x120", "20x120")],
    ),
    "WorseThanConstant": (
        {},
        [("normalized_entropy", "1.1x120", "0.9x120"), ("evaluated_clicks", "900x120", "900x120")],
    ),
    "FeatureMissing": ({"field": "a"}, [('feature_missing{field="a"}', "1x120", "0x120")]),
    "Skipping": ({"state": "skipping"}, [('state{state="skipping"}', "1x120", "0x100 1x20")]),
    "GateShut": ({}, [('gate_shut{reason="worse"}', "1x120", "0x115 1x5")]),
    "GateShut: early in a hold": (
        {},
        [('gate_shut{reason="label_shift"}', "0x108 1x11", "0x115 1x5")],
    ),
    "StaleCheckpoint": (
        {"kind": "checkpoint"},
        [
            ('snapshot_age_seconds{kind="checkpoint"}', "0+60x120", "290x120"),
            ('snapshot_interval_seconds{kind="checkpoint"}', "300x120", "300x120"),
        ],
    ),
    "StaleWeights": (
        {"kind": "weights"},
        [
            ('snapshot_age_seconds{kind="weights"}', "0+60x120", "25x120"),
            ('snapshot_interval_seconds{kind="weights"}', "30x120", "30x120"),
        ],
    ),
    "SliceMiscalibrated": (
        {},
        [("slice_calibration_ratio", "0.7x120", "0.7x120"), ("slice_clicks", "900x120", "20x120")],
    ),
    "SliceShifted": ({}, [("slice_shifted", "1x120", "0x120")]),
    "SliceShifted: at once": ({}, [("slice_shifted", "0x119 1", "1x119 0")]),
    "SplitBroken": ({}, [("experiment_split_broken", "0x100 1x20", "0x110 1x10")]),
    "ServerErrors": (
        {},
        [
            ('serve_requests_total{code="200"}', "0+1000x120", "0+1000x120"),
            ('serve_requests_total{code="413"}', "0+20x120", "0+5x120"),
        ],
    ),
    "ServerBehind": (
        {},
        [
            ("serve_version", "9x120", "0+1x120"),
            ('snapshot_version{kind="weights"}', "1+1x120", "1+1x120"),
        ],
    ),
    "RetentionClose": ({}, [("retention_headroom_seconds", "9000-60x120", "86400x120")]),
    "MemoryNearBudget": (
        {},
        [("model_bytes", "80x120", "50x120"), ("model_budget_bytes", "100x120", "100x120")],
    ),
}


def series(name):
    metric, _, labels = name.rstrip("}").partition("{")
    if name == "up":
        return 'up{job="stream-ftrl",model="m"}'
    model = "" if "model=" in labels else 'model="m",'
    return f"stream_ftrl_{metric}{{{model}{labels}}}"


@pytest.mark.parametrize("case", sorted({*CASES, *(a.removeprefix("StreamFtrl") for a in ALERTS)}))
def test_it_fires_and_stays_silent(case, program, tmp_path):
    alert = "StreamFtrl" + case.partition(":")[0]
    (labels, inputs), rule = CASES[case], ALERTS[alert]
    firing = {
        "exp_labels": {k: v for k, v in ({"model": "m"} | labels | rule["labels"]).items() if v},
        "exp_annotations": rule["annotations"],
    }
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": series(row[0]), "values": row[column]} for row in inputs],
            "alert_rule_test": [{"eval_time": "2h", "alertname": alert, "exp_alerts": expected}],
        }
        for column, expected in ((1, [firing]), (2, []))
    ]
    # promtool would evaluate all the other alerts too, for every minute.
    needed = [each for each in GROUP["rules"] if each is rule or "record" in each]
    rules = tmp_path / "rules.yaml"
    rules.write_text(yaml.safe_dump({"groups": [GROUP | {"rules": needed}]}))
    path = tmp_path / "test.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": tests}))
    result = subprocess.run(
        [program("promtool"), "test", "rules", path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_configuration_and_the_rules(program):
    command = [program("promtool"), "check", "config", RULES.with_name("prometheus.yml")]
    assert f"SUCCESS: {len(ALERTS) + 1} rules found" in subprocess.check_output(command, text=True)


def test_the_rules_use_real_metrics_and_each_has_a_runbook_entry():
    known = {metric.name for group in CATALOGUE for metric in group.metrics}
    known |= set(
        re.findall(
            r"TYPE stream_ftrl_(\w+)", ServerMetrics({"m": "m"}).page({"m": (1, 1)}).decode()
        )
    )
    assert set(re.findall(r"(?<!:)stream_ftrl_(\w+)", RULES.read_text())) <= known
    runbook = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"### (StreamFtrl\w+)", runbook)) == set(ALERTS)
