"""Finds a checkpoint, and makes a learner of it under today's settings."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from stream_ftrl.batches import Span, State, unnest
from stream_ftrl.config.events import MOST_BUCKETS, history_name, stored_fields
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, field_id, numeric_keys
from stream_ftrl.events.schema import Schema
from stream_ftrl.model.history import restored_history
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.checkpoints import Checkpoint, Checkpoints
from stream_ftrl.snapshots.manifests import Change, CheckpointInfo, united
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster
from stream_ftrl.trainer.forgetting import purge
from stream_ftrl.trainer.learner import Learner, Restored

log = logging.getLogger(__name__)

_TUNABLE = ("impressions", "clicks", "only_if", "features", "join", "sampling", "model")
_OPERATIONAL = ("join.idle_timeout", "join.copartitioned", "join.max_lost_clicks")
_REMEMBERED_CHANGES = 100


def saved_settings(info: CheckpointInfo) -> Settings:
    """Return the settings that a checkpoint was written with, less their secrets."""
    own = {"features": stored_fields(info.settings["features"]), "schema_registry": {"url": ""}}
    return Settings.model_validate(info.settings | own)


def restore_learner(
    settings: Settings, checkpoint: Checkpoint, skips: Sequence[Span], own_quality: bool = True
) -> Learner:
    info = checkpoint.manifest.info
    return Learner(settings, skips, restored(settings, checkpoint.state, info, own_quality))


def restored(settings: Settings, state: State, info: CheckpointInfo, own_quality: bool) -> Restored:
    """Return a checkpoint's model, adapted to the settings and without what was forgotten since.

    Without `own_quality`, the figures of recent examples start afresh.
    """
    saved = saved_settings(info)
    old = FeatureSpec.of(saved)
    new = FeatureSpec.of(settings)
    own = unnest("model", state)
    history = restored_history(settings, own, saved.model)
    model = Model.restore(settings.model, own, saved.model, history)
    readings = _reread_fields(model, old, new, info)
    if info.forgotten_since:
        purge(info.forgotten_since, old.fields | new.fields, model)
    schema = None
    if "schema" in state and settings.impressions.format == saved.impressions.format:
        schema = msgspec.json.decode(state["schema"].tobytes(), type=Schema)
    return Restored(
        model=model,
        readings=readings,
        forgotten=united(info.forgotten, info.forgotten_since),
        evaluator=unnest("evaluator", state) if own_quality else None,
        dropped=state["dropped"].copy(),
        positions=unnest("positions", state),
        schema=schema,
    )


def _reread_fields(
    model: Model, old: FeatureSpec, new: FeatureSpec, info: CheckpointInfo
) -> dict[str, str]:
    """Drop the weights of fields that are now read in another way, and return every reading.

    A field that is only left out keeps its weights, since that may be a mistake. Its history goes,
    with the weights that fit it: after a pause, every value would look idle or new.
    """
    for name in old.with_history:
        if name not in new.with_history or old.reading(name) != new.reading(name):
            log.warning("the history of %s is dropped: it is off, or read anew", name)
            model.forget_field(field_id(history_name(name)), ())
    readings = {}
    names = {*info.scales, *info.readings, *old.fields, *new.fields} - {*new.histories}
    for name in sorted(names):
        was = old.reading(name) or info.readings.get(name)
        now = new.reading(name)
        readings[name] = now or was or ""
        if was and now and was != now and name != ALL_OTHERS:
            log.warning(
                "%s starts afresh: it was read as %s, and is now read as %s", name, was, now
            )
            model.forget_field(field_id(name), numeric_keys(name, MOST_BUCKETS))
    return readings


def changes_since(info: CheckpointInfo, settings: Settings) -> list[Change]:
    """Return the checkpoint's record of changed settings, with those that differ now."""
    saved = info.settings | {"features": saved_settings(info).without_secrets()["features"]}
    before = dict(_leaves(saved))
    now = dict(_leaves(settings.without_secrets()))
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
    """Open a model's checkpoints for reading, without disturbing its writer."""
    topic = settings.topic("checkpoints")
    if not Cluster.connect(settings.client).partition_count(topic):
        raise StreamFtrlError(
            f"there is no model {settings.name}: the topic {topic} does not exist."
        )
    with TopicLog(settings.client, topic) as topic_log:
        yield topic_log


def load_fork(settings: Settings, source: str) -> Checkpoint:
    """Load the checkpoint that `--fork-from` names, which must be another model's."""
    if source.partition("@")[0] == settings.name:
        raise SettingsError("--fork-from takes another model's name, as NAME or NAME@GENERATION")
    return load_named(settings, source)


def load_named(settings: Settings, source: str) -> Checkpoint:
    """Load the checkpoint that `NAME` or `NAME@GENERATION` stands for."""
    name, at, generation = source.partition("@")
    if at and not generation.isdecimal():
        raise SettingsError(f"{source!r} is neither NAME nor NAME@GENERATION")
    with checkpoints_log(settings.renamed(name)) as topic_log:
        found = Checkpoints(topic_log)
        if not found.newest:
            raise StreamFtrlError(
                f"the model {name} has no checkpoint yet. Check its name, or wait for its first."
            )
        newest = None if at else found.load_newest()
        return newest or found.load(found.find(int(generation) if at else None))


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting that bears on the model."""
    for key, value in tree.items():
        if prefix or key in _TUNABLE:
            if isinstance(value, dict) and prefix != "features.":
                yield from _leaves(value, f"{prefix}{key}.")
            elif isinstance(value, dict):  # a checkpoint may lack the options that are not set
                options = value | {"known_when_scoring": None}  # vouching changes no feature
                yield prefix + key, {name: v for name, v in options.items() if v is not None}
            else:
                yield prefix + key, value
