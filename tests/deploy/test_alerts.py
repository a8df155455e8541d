"""Each alert fires on one set of series and is silent on a close one, as `promtool` judges."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.metrics.causes import Cause, Level
from stream_ftrl.serving.http.metrics import ServerMetrics

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/prometheus/alerts.yaml"
[GROUP] = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"] if "alert" in rule}
KEPT = 'impressions_total{outcome="negative"}'
TRAINER, OTHER_TRAINER = 'info{role="run"}', 'info{role="run",model="other"}'
RESTARTS = "1x100 2x4 3x4 4x4 5x4"


def health(reason):
    return f'health{{reason="{reason}",meaning="why"}}'


def from_health(reason, *more, fires="2x120", silent="2x100 stale"):
    """Return the case of an alert that follows the process's own reason."""
    return {"reason": reason, "meaning": "why"}, [(health(reason), fires, silent), *more]


# The labels of the alert, and series as (name, values when it fires, values when it is silent).
CASES = {
    "Down": ({"job": "stream-ftrl", "model": ""}, [("up", "0x120", "1x120")]),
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
    "TrainerGone: though staging has one": (
        {},
        [
            ('info{role="run",namespace="staging"}', "1x120", "1x120"),
            (TRAINER, "1x110 stale", "1x120"),
        ],
    ),
    "TrainerGone: dies at every start": (
        {},
        [
            (TRAINER, "1x110 stale _ 1 stale _ 1 stale _ 1 stale", "1x120"),
            (
                'health_duration_seconds{reason="starting"}',
                "_x111 9x9",
                "_x110 0+60x10",
            ),
        ],
    ),
    "TrainerGone: dies before each checkpoint": (
        {},
        [
            (TRAINER, "1x120", "1x120"),
            ("process_start_time_seconds", RESTARTS, RESTARTS),
            ('snapshot_version{kind="checkpoint"}', "7x120", "7x100 8x4 9x4 10x9"),
        ],
    ),
    "GateShut": from_health("leak"),
    "GateShut: through a restart": from_health("leak", fires="2x117 stale _ 2", silent="_x119 2 2"),
    "LabelShift": from_health("label_shift", fires="_x115 2x5", silent="_x118 2x2"),
    "HoldingForClicks": from_health("input_stopped"),
    "WorkersGone": from_health("no_workers", (health("stuck"), "stale", "2x120"), silent="2x120"),
    "ImpressionsLost": from_health(
        "no_traffic", ("serve_events_total", "0+6000x120", "0+6x120"), silent="1x120"
    ),
    "ConfirmationsLost": from_health("confirmations_lost"),
    "WorseThanConstant": from_health("worse_than_constant"),
    "Disconnected": from_health("disconnected", silent="_x117 2x3"),
    "Stuck": from_health("stuck"),
    "StaleCheckpoint": from_health("stale_checkpoint"),
    "RetentionClose": from_health("retention"),
    "ClicksLost": from_health("outage", fires="0x120"),
    "StaleWeights": from_health("frozen"),
    "Skipping": from_health("skipping", silent="_x100 1x20"),
    "FallingBehind": from_health(
        "behind", ("delay_seconds", "1000+10x120", "90000-300x120"), silent="1x120"
    ),
    "SliceShifted": (
        {"field": "a", "value": "b"},
        [('slice_shifted{field="a",value="b"}', "1x120", "0x120")],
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
    "FeatureMissing": ({"field": "a"}, [('feature_missing{field="a"}', "1x120", "0x120")]),
    "SliceMiscalibrated": (
        {},
        [("slice_calibration_ratio", "0.7x120", "0.7x120"), ("slice_clicks", "900x120", "20x120")],
    ),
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
    "MemoryNearBudget": (
        {},
        [("model_bytes", "80x120", "50x120"), ("model_budget_bytes", "100x120", "100x120")],
    ),
}


def series(name):
    metric, _, labels = name.rstrip("}").partition("{")
    if name == "up":
        return 'up{job="stream-ftrl",namespace="live"}'
    if name.startswith("process_"):
        return f'{name}{{namespace="live"}}'
    model = "" if "model=" in labels else 'model="m",'
    namespace = "" if "namespace=" in labels else 'namespace="live",'
    return f"stream_ftrl_{metric}{{{model}{namespace}{labels}}}"


def filled(text, labels):
    """Return an annotation with the first label that has a value in place of each template."""

    def value(template):
        return next(filter(None, map(labels.get, re.findall(r"\$labels\.(\w+)", template[0]))), "")

    return re.sub("{{.*?}}", value, text)


@pytest.mark.parametrize("case", sorted({*CASES, *(a.removeprefix("StreamFtrl") for a in ALERTS)}))
def test_it_fires_and_stays_silent(case, program, tmp_path):
    alert = "StreamFtrl" + case.partition(":")[0]
    (labels, inputs), rule = CASES[case], ALERTS[alert]
    if not any(name == "up" for name, *_ in inputs):
        inputs = [*inputs, ("up", "1x120", "1x120")]
    labels = {"model": "m", "namespace": "live"} | labels | rule["labels"]
    texts = {name: filled(text, labels) for name, text in rule["annotations"].items()}
    assert texts["summary"].startswith("m: ") or not labels["model"]
    firing = {"exp_labels": {k: v for k, v in labels.items() if v}, "exp_annotations": texts}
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
    assert f"SUCCESS: {len(GROUP['rules'])} rules found" in subprocess.check_output(
        command, text=True
    )


def test_the_rules_use_real_metrics_and_each_has_a_runbook_entry():
    known = {metric.name for group in CATALOGUE for metric in group.metrics}
    known |= set(
        re.findall(
            r"TYPE stream_ftrl_(\w+)", ServerMetrics({"m": "m"}).page({"m": (1, 1)}).decode()
        )
    )
    assert set(re.findall(r"(?<!:)stream_ftrl_(\w+)", RULES.read_text())) <= known
    runbook = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"(?:###|\n\|) (StreamFtrl\w+)", runbook)) == set(ALERTS)


def test_each_critical_reason_has_one_page_and_its_row_in_the_runbook():
    runbook = (ROOT / "docs/operations.md").read_text()
    paged = ["no_trainer"]  # which no process can say of itself
    for name, rule in ALERTS.items():
        selector = re.match(r'model:stream_ftrl_health:max{reason=~?"(.*?)"', rule["expr"])
        if selector:
            reasons = selector[1].split("|")
            [row] = re.findall(rf"\n\| {name} .*", runbook)
            assert re.findall(r"health\.md#(\w+)", row) == reasons
            paged += reasons if rule["labels"]["severity"] == "critical" else []
    critical = [cause for cause in Cause if cause.level is Level.CRITICAL]
    assert sorted(paged) == sorted([*critical, "no_traffic"])
