"""`run` on real Kafka, with traffic that happens now."""

import pytest

from stream_ftrl import Scorer
from tests.system.topics import live_traffic


@pytest.mark.new_interpreter
def test_it_learns_publishes_stops_cleanly_and_continues(deployment):
    with live_traffic(deployment):
        first = deployment.start().reaches("learning")
        first.until(lambda: first.metric("snapshot_version", kind="weights"))
        assert first.get("/healthz") == "learning\n"
        assert first.get("/readyz") == "learning\n"
        first.until(lambda: first.metric("normalized_entropy") < 0.99)
        assert "stopped cleanly" in first.stop()
        assert "learning:" not in first.log.rpartition("wrote checkpoint")[2]
        stopped = deployment.newest()

        second = deployment.start()
        second.says(f"restored checkpoint {stopped['generation']} .* {stopped['model_digest']}")
        with Scorer.follow(f"{deployment.name}.weights", deployment.broker.properties) as scorer:
            version = scorer.version
            second.until(lambda: scorer.version > version)
    report = deployment.replay("--flush")
    deployment.learns_all_of(second, report)
    assert second.metric("after_quiet_total") == 0
    assert report["calibration"] == pytest.approx(1, abs=0.15)
