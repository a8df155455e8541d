"""Which model writes a log. Two that shared one would make its readers flip between them."""

from collections.abc import Callable

from stream_ftrl.batches import Entry
from stream_ftrl.errors import SettingsError
from stream_ftrl.store.log import Log, backwards

OWNER_KEY = b"writer"
"""Its value is the model's name. The first release left that empty."""


def owner_of(log: Log, named_in: Callable[[Entry], str | None]) -> str | None:
    """The newest word on the owner. `named_in` reads it from a manifest, to spare a scan."""
    for entry in backwards(log, *log.bounds()):
        name = (entry.value or b"").decode() or None if entry.key == OWNER_KEY else named_in(entry)
        if name is not None:
            return name
    return None


def foreign_topic(topic: str, owner: str, name: str) -> SettingsError:
    owner = f"the model {owner}" if owner else "another model"
    return SettingsError(
        f"the topic {topic} belongs to {owner}. Give {name} a checkpoints.topic, a weights.topic "
        "and an examples.topic of its own, or set them to null."
    )
