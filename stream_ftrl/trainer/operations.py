"""The `snapshots` commands: look at what a model has stored, and leave requests for its trainer.

None of this fences the trainer.
"""

import re
import secrets
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec

from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.manifests import REQUEST, CheckpointManifest, Forgotten, Request
from stream_ftrl.snapshots.weights import log as weights_log
from stream_ftrl.snapshots.weights.file import Header, Version, write_version, write_weights
from stream_ftrl.snapshots.weights.writer import retained
from stream_ftrl.sources.kafka.client import Sender
from stream_ftrl.sources.kafka.failures import attempts
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster
from stream_ftrl.trainer.reports import current_report
from stream_ftrl.trainer.requests import check_unlearnt, format_span
from stream_ftrl.trainer.restoring import checkpoints_log, restore_learner, saved_settings

ANSWER_SECONDS = 30
_SEND_TIMEOUT = 30 * SECOND  # a producer would wait five minutes for a dead broker


def list_checkpoints(settings: Settings) -> list[dict[str, Any]]:
    """Return a row for each checkpoint that is kept."""
    with log_if_any(settings, settings.topic("checkpoints")) as topic_log:
        if not topic_log:
            return []
        found = Checkpoints(topic_log)
        replaced_by = {kept.chunks.generation: kept.replaced_by for kept in found.kept}
        return [
            _checkpoint_row(manifest) | {"replaced_by": replaced_by[manifest.generation]}
            for manifest in found.manifests()
        ]


def list_weights(settings: Settings) -> list[dict[str, Any]]:
    """Return a row for each version that can be pinned, now and for some minutes to come."""
    return list(map(_weights_row, retained(_stored_versions(settings), settings.weights.keep)))


def _stored_versions(settings: Settings) -> list[weights_log.WeightsManifest]:
    with log_if_any(settings, settings.topic("weights")) as topic_log:
        return weights_log.list_versions(topic_log) if topic_log else []


def describe(settings: Settings, generation: int | None) -> dict[str, Any]:
    """Return what `snapshots show` prints of a checkpoint, by default the newest."""
    with checkpoints_log(settings) as topic_log:
        manifest = Checkpoints(topic_log).find(generation)
    with log_if_any(settings, settings.topic("weights")) as weights:
        served = weights_log.newest_manifest(weights, *weights.bounds()) if weights else None
    info = manifest.info
    return {
        **_checkpoint_row(manifest),
        "frozen": info.frozen,
        "serving": served and _weights_row(served),
        "scales": {name: {"linear": a, "factors": c} for name, (a, c) in info.scales.items()},
        "half_life_days": {name: round(each / 86_400, 3) for name, each in info.half_lives.items()},
        "topics": dict(info.inputs),
        "skips": list(map(format_span, info.skips)),
        "forgotten": {name: len(keys) for name, keys in info.forgotten.items()},
        "changes": [
            {"clock": _time(change.clock), "examples": change.examples, "settings": change.settings}
            for change in info.changes
        ],
        "settings": info.settings,
    }


def export_weights(settings: Settings, path: Path, generation: int | None) -> str:
    """Write a checkpoint's weights, or else the served ones, to a file. Return a message."""
    if generation is None:
        return _export_served(settings, path)
    with checkpoints_log(settings) as topic_log:
        found = Checkpoints(topic_log)
        checkpoint = found.load(found.find(generation))
    info = checkpoint.manifest.info
    saved = saved_settings(info).model_copy(update={"weights": settings.weights})
    header = Header.of(saved, 0, info.clock, info.examples, wall_time())
    write_weights(path, header, restore_learner(saved, checkpoint, ()).weights())
    return f"Wrote the weights of checkpoint {generation} to {path}."


def _export_served(settings: Settings, path: Path) -> str:
    topic = settings.topic("weights")
    with log_if_any(settings, topic) as topic_log:
        served = weights_log.WeightsReader(topic_log).poll() if topic_log else None
    if not served:
        raise StreamFtrlError(
            f"nothing is published in {topic}. --generation exports a checkpoint."
        )
    header, weights = served.version
    write_version(path, Version(header, weights))
    return f"Wrote version {header.version} to {path}."


def hashed_features(pairs: list[str]) -> Forgotten:
    """Return the key of each FIELD=VALUE. A field's name may have an `=` in brackets."""
    features: Forgotten = {}
    for number, pair in enumerate(pairs, 1):
        match = re.fullmatch(r"((?:\[[^]]*\]|[^=[])+)=(.*)", pair, re.DOTALL)
        if not match:
            raise SettingsError(f"argument {number} is not of the form FIELD=VALUE")
        field, value = match.groups()
        features.setdefault(field, []).append(hash_text(value, hash_text(field)))
    return features


def ask_writer(settings: Settings, request: Request) -> str:
    """Leave a request for the trainer, wait for its answer, and return a message."""
    with checkpoints_log(settings) as topic_log:
        if request.action == "rollback":
            check_unlearnt(request.skips, Checkpoints(topic_log).find(request.target))
        if request.action == "pin" and request.target not in [
            manifest.version for manifest in _stored_versions(settings)
        ]:
            raise StreamFtrlError(
                f"there is no version {request.target}: see `snapshots list --weights`."
            )
        offset = _send(settings, request)
        if generation := _await_answer(topic_log, offset):
            return f"Done. Checkpoint {generation} records it."
    return f"No answer in {ANSWER_SECONDS}s. The writer applies the request when it next runs."


def take_checkpoint(settings: Settings) -> int:
    """Have the running trainer write a checkpoint, however long that takes. Return its number."""
    with checkpoints_log(settings) as topic_log:
        offset = _send(settings, Request("checkpoint"))
        while not (generation := _await_answer(topic_log, offset)):
            if not is_trainer_running(settings):
                raise StreamFtrlError(
                    f"no trainer of {settings.name} is running, so no checkpoint was written. "
                    "`snapshots list` shows those that there are."
                )
    return generation


def is_trainer_running(settings: Settings) -> bool:
    """Return whether a trainer of the model is reporting. It takes a few seconds to tell."""
    report = current_report(settings)
    return bool(report and report.is_running)


def _send(settings: Settings, request: Request) -> int:
    """Write a request to the checkpoints topic, and return its offset."""
    sender = Sender(
        settings.client,
        settings.topic("checkpoints"),
        delivery_report_only_error=False,
        message_timeout_ms=_SEND_TIMEOUT,
    )
    key = REQUEST + secrets.token_hex(8).encode()
    sender.send(key, msgspec.json.encode(request), partition=0)
    sender.flush()
    return sender.last_offset


def _await_answer(topic_log: TopicLog, offset: int) -> int | None:
    """Return the generation that answers the request at an offset, or None if none comes soon."""
    for _ in attempts(pause=0.3, timeout=ANSWER_SECONDS):
        newest = Checkpoints(topic_log).newest
        if newest and newest.info.requests_done > offset:
            if refusal := newest.info.refusals.get(offset):
                raise StreamFtrlError(f"the writer refused the request: {refusal}")
            return newest.generation
    return None


def log_if_any(settings: Settings, topic: str) -> AbstractContextManager[TopicLog | None]:
    exists = Cluster.connect(settings.client).partition_count(topic)
    return TopicLog(settings.client, topic) if exists else nullcontext()


def _time(milliseconds: int | None) -> str | None:
    return None if milliseconds is None else format_time(milliseconds)


def _checkpoint_row(manifest: CheckpointManifest) -> dict[str, Any]:
    return {
        "generation": manifest.generation,
        "written_at": _time(manifest.written_at),
        "clock": _time(manifest.info.clock),
        "examples": manifest.info.examples,
        "features": manifest.info.features,
        "bytes": manifest.size,
        "model_digest": manifest.model_digest,
    }


def _weights_row(manifest: weights_log.WeightsManifest) -> dict[str, Any]:
    return {
        "version": manifest.version,
        "kind": "full" if manifest.parent is None else "delta",
        "published_at": _time(manifest.published_at),
        "clock": _time(manifest.clock),
        "examples": manifest.examples,
        "bytes": manifest.size,
        "copy_of": manifest.pinned,
    }
