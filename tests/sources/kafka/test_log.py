import pytest

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.sources.kafka.log import TopicLog
from tests.harness import until


@pytest.mark.parametrize(
    ("entries_after", "said"),
    [(None, "does not exist"), (0, "has lost"), (3, "has lost"), (7, "has lost")],
)
def test_a_read_that_a_deletion_overtakes_says_so_and_does_not_wait(
    deployment, entries_after, said
):
    cluster, topic = deployment.cluster, deployment.name

    def make(entries):
        cluster.ensure_topic(topic, config={})
        deployment.send(topic, [(b"entry", 0)] * entries)

    make(10)
    with TopicLog(deployment.broker.properties, topic, timeout=20) as log:
        assert log.bounds() == (0, 10)
        cluster.client.delete_topics([topic])[topic].result()
        until(lambda: not cluster.partition_count(topic))
        if entries_after is not None:
            make(entries_after)
        with pytest.raises(StreamFtrlError, match=said):
            list(log.read(5, 10))
