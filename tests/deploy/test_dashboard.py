import json
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from uuid import uuid4

import yaml

from stream_ftrl.config.base import DAY
from stream_ftrl.config.times import wall_time
from tests.brokers.apache import free_ports
from tests.experiments import EVEN
from tests.harness import until
from tests.serving.server import serving
from tests.system.topics import FRESH, live_traffic

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/dashboard.json").read_text())
OPEN = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
FOLDED = [panel for row in DASHBOARD["panels"] for panel in row.get("panels", ())]
TARGETS = [target for panel in OPEN + FOLDED for target in panel["targets"]]
QUERIES = [target["expr"] for target in TARGETS]
EVERY = {"kind": {"not": "other"}}


def has_data(address, query):
    try:
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return any(row["value"][1] != "NaN" for row in json.load(response)["data"]["result"])
    except urllib.error.URLError:
        return False


def test_it_opens_on_few_panels_and_the_top_row_has_thresholds():
    assert len(OPEN) <= 20
    assert all(row["collapsed"] for row in DASHBOARD["panels"] if row.get("panels"))
    top = [panel for panel in OPEN if panel["gridPos"]["y"] == 1]
    assert sum(panel["gridPos"]["w"] for panel in top) == 24
    for panel in top:
        colours = {
            step["color"] for step in panel["fieldConfig"]["defaults"]["thresholds"]["steps"]
        }
        assert colours == {"green", "orange", "red"}
    assert len({panel["id"] for panel in DASHBOARD["panels"] + FOLDED}) == len(
        DASHBOARD["panels"] + FOLDED
    )


def test_no_query_mixes_two_namespaces():
    for query in QUERIES:
        assert query.count('namespace=~"$namespace|"') == query.count('model="$model"') > 0, query


def test_every_rate_has_two_samples_at_the_default_scrape_of_one_minute():
    """Grafana's window is at least four of a query's least steps, which are 15 s unless set."""
    ranged = [target for target in TARGETS if "[" in target["expr"]]
    assert len(ranged) > 10
    for target in ranged:
        assert set(re.findall(r"\[(.*?)\]", target["expr"])) == {"$__rate_interval"}
        assert 4 * int(target.get("interval", "15s").removesuffix("s")) > 2 * 60, target


def test_prometheus_scrapes_a_trainer_and_every_query_has_data(deployment, program, tmp_path):
    deployment.clicks = deployment.clicks._replace(retention_ms=DAY)
    address, config = f"127.0.0.1:{free_ports(1)[0]}", tmp_path / "prometheus.yml"
    variables = {"$model": deployment.name, "$namespace": "live", "$__rate_interval": "1m"}
    waiting = set(QUERIES)
    for variable, value in variables.items():
        waiting = {query.replace(variable, value) for query in waiting}
    assert len(waiting) > 20

    def all_answered():
        logged = {"timestamp": wall_time(), "served": 0.1, "features": {}}
        events = [(logged | {"impression_id": uuid4().hex, "arm": arm}, 0) for arm in "ab" * 50]
        deployment.send(deployment.impressions.name, events)
        ranker.post("/v1/predict", {"features": {"field_00": "unheard of"}})
        ranker.post("/v1/choose", {"context": {}, "candidates": [{"features": {"field_02": 1}}]})
        waiting.difference_update([query for query in waiting if has_data(address, query)])
        return not waiting

    with live_traffic(deployment), serving(tmp_path, "-c", deployment.config) as ranker:
        deployment.configure(
            fresh=FRESH,
            metrics={"slices": ["field_02"]},
            impressions={"logged_prediction": "served", "arm": "arm", "where": EVERY},
            experiment={"arms": EVEN},
            only_if={"topic": deployment.impressions.name, "where": EVERY},  # each confirms itself
        )
        trainer = deployment.start().reaches("learning")
        job = {
            "job_name": "stream-ftrl",
            "scrape_interval": "1s",
            "static_configs": [
                {"targets": [trainer.address, ranker.address], "labels": {"namespace": "live"}}
            ],
        }
        config.write_text(yaml.safe_dump({"scrape_configs": [job]}))
        flags = [
            f"--config.file={config}",
            f"--web.listen-address={address}",
            f"--storage.tsdb.path={tmp_path}/data",
        ]
        with subprocess.Popen([program("prometheus"), *flags], stderr=subprocess.DEVNULL) as server:
            try:
                until(all_answered)
            finally:
                server.kill()
                print("without data:", *waiting, sep="\n")
        lint = [program("promtool"), "check", "metrics"]
        result = subprocess.run(lint, input=trainer.get("/metrics"), capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (0, "")
