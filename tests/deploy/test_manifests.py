import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from stream_ftrl.config.loading import load_settings

ROOT = Path(__file__).parents[2]


def test_the_compose_file_fits_its_schema_and_keeps_its_ports_on_loopback():
    path = ROOT / "deploy/compose.yaml"
    check = ["-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", path]
    subprocess.run([sys.executable, *check], check=True)
    services = yaml.safe_load(path.read_text())["services"].values()
    assert {port.split(":")[0] for each in services for port in each.get("ports", ())} == {
        "127.0.0.1"
    }
    assert all(
        (path.parent / v.split(":")[0]).exists()
        for each in services
        for v in each.get("volumes", ())
    )


@pytest.mark.parametrize(
    ("overlay", "expected"),
    [
        ("base", {("run", 1, "Recreate")}),
        ("scale-out", {("train", 1, "Recreate"), ("join", 3, "RollingUpdate")}),
    ],
)
def test_kustomize_builds_valid_objects(overlay, expected, program):
    built = subprocess.check_output(
        [program("kustomize"), "build", ROOT / "deploy/kubernetes" / overlay]
    )
    objects, found = list(yaml.safe_load_all(built)), set()
    for each in objects:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
        if each["kind"] == "Deployment":
            spec, pod = each["spec"], each["spec"]["template"]["spec"]
            found.add((pod["containers"][0]["args"][0], spec["replicas"], spec["strategy"]["type"]))
            assert pod["volumes"][0]["configMap"]["name"] in [
                o["metadata"]["name"] for o in objects
            ]
    assert found == expected | {("serve", 2, "RollingUpdate")}


@pytest.mark.parametrize(
    "path",
    [
        "config/minimal.yaml",
        "config/production.yaml",
        "deploy/compose-config.yaml",
        "deploy/kubernetes/base/config.yaml",
    ],
)
def test_the_shipped_settings_load(path, monkeypatch):
    for name in ("BOOTSTRAP_SERVERS", "USERNAME", "PASSWORD"):
        monkeypatch.setenv(f"KAFKA_{name}", "from-the-environment")
    assert "from-the-environment" not in str(load_settings(ROOT / path).without_secrets())


def test_no_deployment_learns_every_field():
    paths = [ROOT / "config/production.yaml", ROOT / "config/conversions.yaml"]
    for path in paths + list(ROOT.glob("deploy/**/*config.yaml")):
        assert "*" not in yaml.safe_load(path.read_text())["features"], path


def test_the_pod_monitor_gives_the_job_name_that_the_alerts_need():
    monitor, trainer = (
        yaml.safe_load((ROOT / "deploy/kubernetes" / name).read_text())["spec"]
        for name in ("pod-monitor.yaml", "base/trainer.yaml")
    )
    labels, pod = trainer["template"]["metadata"]["labels"], trainer["template"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert monitor["podMetricsEndpoints"][0]["port"] == pod["containers"][0]["ports"][0]["name"]
    alerts = (ROOT / "deploy/prometheus/alerts.yaml").read_text()
    assert f'job="{labels[monitor["jobLabel"]]}"' in alerts


def test_the_operator_gets_the_monitor_and_the_alerts_under_the_label_of_its_release(tmp_path):
    printed = subprocess.check_output([ROOT / "deploy/kubernetes/monitoring", "123"], cwd=tmp_path)
    monitor, rules = yaml.safe_load_all(printed)
    assert (monitor["kind"], rules["kind"]) == ("PodMonitor", "PrometheusRule")
    assert monitor["metadata"]["labels"] == rules["metadata"]["labels"] == {"release": "123"}
    assert rules["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())


def test_the_image_has_the_extras_that_settings_can_ask_for():
    [extras] = re.findall(r"\.\[(.*)\]", (ROOT / "deploy/Dockerfile").read_text())
    assert {"avro", "protobuf", "msk", "serve"} <= set(extras.split(","))


def test_plain_prometheus_finds_the_same_pods_under_the_same_name():
    [job] = yaml.safe_load((ROOT / "deploy/prometheus/kubernetes.yml").read_text())[
        "scrape_configs"
    ]
    assert (job["job_name"], job["relabel_configs"][0]["regex"]) == (
        "stream-ftrl",
        "stream-ftrl;metrics",
    )
