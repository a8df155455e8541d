"""The ACLs that a model needs, on a cluster that has them."""

from stream_ftrl.config.events import as_tuple
from stream_ftrl.config.settings import Settings


def acls(settings: Settings) -> list[tuple[str, str, str, str]]:
    """Return each resource, its name, the operations on it, and the commands that need them."""
    prefix = f"stream-ftrl.{settings.name}"
    reading = "Describe, DescribeConfigs, Read"
    inputs = dict.fromkeys(
        name for side in settings.sides for name in as_tuple(settings.events(side).topic)
    )
    rows = [("topic", name, reading, "run, join, replay") for name in inputs]
    examples = f"{reading}, Write, Alter"  # workers add partitions
    rows += [
        ("topic", settings.topic("checkpoints"), f"{reading}, Write", "run, train, snapshots"),
        ("topic", settings.topic("weights"), f"{reading}, Write", "run, train; scorers only read"),
        ("topic", settings.topic("examples"), examples, "join; train only reads"),
        ("group", f"{prefix} (prefixed)", "Read", "run, join, train; status only describes"),
        ("transactional id", f"{prefix} (prefixed)", "Describe, Write", "run, join, train"),
    ]
    if settings.fresh.enabled:
        rows.append(("topic", settings.early_topic, examples, "join; train only reads"))
    idempotent = "snapshots"
    if settings.dead_letters.topic:
        rows.append(("topic", settings.dead_letters.topic, "Describe, Write", "run, join, train"))
        idempotent += ", run, join, train"
    rows.append(("cluster", "kafka-cluster", "IdempotentWrite", f"{idempotent}; on MSK with IAM"))
    return rows
