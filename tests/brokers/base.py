"""What every test broker has in common."""

# One node, quick to form groups, compact and expire. Tests write old timestamps, so nothing
# expires unless its topic says so, and topics never appear by themselves, as in most clusters.
TEST_SETTINGS = {
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "log.cleaner.backoff.ms": 200,
    "log.cleaner.dedupe.buffer.size": 8 * 1024 * 1024,
    "log.index.size.max.bytes": 1024 * 1024,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 500,
    "log.retention.ms": -1,
    "log.segment.delete.delay.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
}


class NoBroker(Exception):
    """This machine cannot run the broker that was asked for."""


class Broker:
    def __init__(self, address):
        self.address = address

    @property
    def properties(self):
        """librdkafka properties that reach this broker."""
        return {"bootstrap.servers": self.address}
