"""The way from a table to a promoted challenger and back, as docs/evaluating.md has it."""

import json

from stream_ftrl import Scorer
from tests.system.topics import live_traffic
from tests.traffic import Traffic

WITHOUT = "--set=features.field_02=ignore"


def test_fit_go_live_shadow_verdict_promote_and_go_back(deployment):
    history, table, name = (
        Traffic(6, events_per_second=5).next(20_000),
        deployment.directory / "t.jsonl",
        deployment.name,
    )
    events = list(map(json.loads, history.impressions.values))
    rows = [
        e["features"] | {"time": e["timestamp"], "click": y}
        for e, y in zip(events, history.labels.tolist(), strict=True)
    ]
    table.write_text("\n".join(map(json.dumps, rows)))
    columns, report = (table, "--label", "click", "--time", "time"), deployment.directory / "r.json"
    deployment.configure(checkpoints={"keep": {"hourly": 0, "daily": 0}})
    deployment.cli("fit", *columns, WITHOUT, "--as", name)
    deployment.cli(
        "compare", *columns, "--vary", "features.field_02=ignore,category", "--report", report
    )
    assert json.loads(report.read_text())[1]["verdict"] == "better"

    with live_traffic(deployment):
        champion = deployment.start("run", WITHOUT)
        champion.says("restored checkpoint 1 .* 20,000 examples")
        shadow = deployment.start("run", f"--set=name={name}-shadow", "--fork-from", name)
        with Scorer.follow(f"{name}.weights", deployment.broker.properties) as scorer:

            def serves_the_challenger():
                return "field_02" in scorer.explain(events[0])["fields"]

            shadow.until(lambda: deployment.newest(f"{name}-shadow").get("examples", 0) > 21_000)
            assert not serves_the_challenger()
            deployment.cluster.ensure_topic(f"{name}-young.checkpoints")
            refusal = deployment.cli("run", "--promote", f"{name}-young", code=1).stderr
            assert f"the model {name}-young has no checkpoint yet" in refusal
            promoted = deployment.start("run", "--promote", f"{name}-shadow")
            promoted.until(serves_the_challenger)
            champion.says("is fenced")
            promoted.stop()
            again = deployment.start("run", "--promote", f"{name}-shadow")
            again.says("has been promoted before")
            restarted = deployment.newest()["generation"]
            again.until(lambda: deployment.newest()["generation"] > restarted + 2)
            rows = json.loads(deployment.cli("snapshots", "list", "--json").stdout)
            [generation] = [r["generation"] for r in rows if r["replaced_by"] == f"{name}-shadow"]
            back = deployment.start("run", WITHOUT, "--promote", f"{name}@{generation}")
            back.until(lambda: not serves_the_challenger())
