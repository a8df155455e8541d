"""`stream-ftrl status` beside a real trainer, on real Kafka."""

import json
import re
import shlex

from stream_ftrl.trainer import reports
from tests.harness import cli
from tests.system.topics import live_traffic


def test_status_follows_a_trainer_through_its_life(deployment, monkeypatch):
    with live_traffic(deployment):
        never_ran = deployment.cli("status", code=1).stdout
        assert "no_trainer" in never_ran
        assert f"stream-ftrl run -c {deployment.config}" in never_ran

        trainer = deployment.start()
        trainer.until(lambda: trainer.metric("health", reason="healthy") == 0)
        trainer.until(lambda: reports.current_report(deployment.settings).is_publishing)
        healthy = json.loads(deployment.cli("status", "--json").stdout)
        assert (healthy["learning"], healthy["publishing"], healthy["troubles"]) == (True, True, [])
        assert healthy["served_version"] > 0
        assert 0 <= healthy["served_age_seconds"] < 60

        deployment.cli("snapshots", "freeze")
        trainer.until(lambda: trainer.metric("health", reason="frozen"))
        frozen = deployment.cli("status", code=1).stdout
        assert re.search(r"learning +yes\s+publishing +no\s+serving +version \d+", frozen)
        first_command = re.search(r"^ +stream-ftrl (.*)", frozen, re.MULTILINE)[1]
        cli(*shlex.split(first_command))
        trainer.until(lambda: trainer.metric("frozen") == 0)

        trainer.stop()
        stopped = reports.current_report(deployment.settings)
        assert stopped.troubles[0][:2] == ("no_trainer", "it was stopped")

        trainer = deployment.start().reaches("learning")
        trainer.until(lambda: reports.current_report(deployment.settings).is_running)
        trainer.kill()
    monkeypatch.setattr(reports, "_SILENT_SECONDS", 2)
    [trouble] = reports.current_report(deployment.settings).troubles
    assert trouble.cause == "no_trainer"
    assert "killed" in trouble.detail
