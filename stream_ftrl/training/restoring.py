"""From a checkpoint to a learner, under today's settings."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stream_ftrl.batches import Span
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.kafka.log import TopicLog
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.store.checkpoints import Checkpoint, Checkpoints
from stream_ftrl.store.manifests import Change, CheckpointInfo
from stream_ftrl.training.learner import Learner

log = logging.getLogger(__name__)

_TUNABLE = ("impressions", "clicks", "features", "join", "sampling", "model")
_OPERATIONAL = ("join.idle_timeout",)
_REMEMBERED_CHANGES = 100


def restore_learner(settings: Settings, checkpoint: Checkpoint, skips: Sequence[Span]) -> Learner:
    info = checkpoint.manifest.info
    saved = ModelSettings.model_validate(info.settings["model"])
    return Learner(settings, [*info.skips, *skips], (checkpoint.state, saved), info.scales)


def changes_since(info: CheckpointInfo, settings: Settings) -> list[Change]:
    """The checkpoint's record of changed settings, with those that differ now."""
    before, now = (dict(_leaves(tree)) for tree in (info.settings, settings.without_secrets()))
    changed = {
        key: (before.get(key), now.get(key))
        for key in sorted(before | now)
        if before.get(key) != now.get(key) and key not in _OPERATIONAL
        if key in before or now[key]  # a setting that is new in this release, and off
    }
    for key, (old, new) in changed.items():
        log.info("%s has changed from %s to %s, and applies from here on", key, old, new)
    change = [Change(info.clock, info.examples, changed)] if changed else []
    return [*info.changes, *change][-_REMEMBERED_CHANGES:]


@contextmanager
def checkpoints_log(settings: Settings) -> Iterator[TopicLog]:
    """A model's checkpoints, read without disturbing its writer."""
    topic = settings.topic("checkpoints")
    if not Cluster.connect(settings.kafka).partition_count(topic):
        raise StreamFtrlError(
            f"there is no model {settings.name}: the topic {topic} does not exist."
        )
    with TopicLog(settings.kafka, topic) as topic_log:
        yield topic_log


def load_fork(settings: Settings, source: str) -> Checkpoint:
    """The checkpoint that `NAME` or `NAME@GENERATION` stands for."""
    name, at, generation = source.partition("@")
    if name == settings.name or (at and not generation.isdecimal()):
        raise SettingsError("--fork-from takes another model's name, as NAME or NAME@GENERATION")
    with checkpoints_log(settings.renamed(name)) as topic_log:
        found = Checkpoints(topic_log)
        newest = None if at else found.load_newest()
        return newest or found.load(found.find(int(generation) if at else None))


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if prefix or key in _TUNABLE:
            if isinstance(value, dict) and prefix != "features.":
                yield from _leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value
