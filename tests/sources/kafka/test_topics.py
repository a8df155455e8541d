"""What is said of a snapshot topic that someone else has made."""

import pytest

from stream_ftrl.sources.kafka.topics import Cluster
from tests.harness import until

LOSES, GROWS = "retention can delete the only snapshot", "it grows without end"


@pytest.mark.parametrize(
    ("policy", "retention", "harm"),
    [
        ("compact", {"retention.ms": "60000"}, None),
        ("compact,delete", {"retention.ms": "-1"}, None),
        ("compact,delete", {"retention.ms": "60000"}, LOSES),
        ("delete", {"retention.ms": "-1", "retention.bytes": "1000000"}, LOSES),
        ("delete", {"retention.ms": "-1"}, GROWS),
    ],
)
def test_a_topic_that_expires_or_grows_is_warned_of(
    broker, unique_name, caplog, policy, retention, harm
):
    cluster = Cluster(broker.properties)
    cluster.ensure_topic(unique_name, config={"cleanup.policy": policy} | retention)
    until(lambda: cluster.config(unique_name).get("cleanup.policy") == policy)
    cluster.ensure_topic(unique_name)
    warning = f"{unique_name} has cleanup.policy={policy}, so {harm}. Set cleanup.policy=compact."
    assert [line for line in caplog.messages if unique_name in line] == ([warning] if harm else [])
