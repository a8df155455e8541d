"""Reads logged decisions: a request, the answer that it got, and what came of it."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Events, Hashes, Ints, Records
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.serving.reading.requests import Reader, check_context, without_nan
from stream_ftrl.sources.objects import to_json

NO_TIME = -1

# Within these, no sum of the powers of weights and rewards overflows.
_LARGEST_REWARD = 1e50
_LEAST_PROPENSITY = 1e-20


class Decision(msgspec.Struct):
    """A decision without its request. Members that it does not name are ignored."""

    chosen: list[int]
    propensities: list[float]
    place_propensities: list[float] | None = None
    rewards: list[float | bool] | None = None
    impression_ids: list[msgspec.Raw] | None = None
    click_values: list[float] | None = None
    timestamp: int | float | str | None = None


class _Line(Decision, kw_only=True):
    """A decision as JSON. Events stay raw, since only the scanner reads them."""

    context: msgspec.Raw
    candidates: list[msgspec.Raw] | None = None


_DECISION = msgspec.json.Decoder(Decision)
_LINE = msgspec.json.Decoder(_Line)


class Keys(NamedTuple):
    """What ties some decisions to the rest of the log."""

    times: Ints
    """For each decision. NO_TIME if it has none."""
    ids: Hashes
    """For each shown item: the hash of its impression's id, or else 0."""
    errors: dict[int, str]
    """By a decision's row: why it is malformed."""


class DecisionReader:
    """Reads decisions that have their rewards, or else ids with `id_parts` parts."""

    def __init__(self, requests: Reader, id_parts: int) -> None:
        self._requests = requests
        self._id_parts = id_parts
        id_paths = tuple(f"id.{part}" for part in range(id_parts)) if id_parts > 1 else "id"
        self._decoder = Decoder(ImpressionSettings(id=id_paths, time="time", request_id=None))
        self._seen_ids: set[int] = set()

    def read(self, record: Any) -> tuple[Decision, Blobs | bytes]:
        """Return a decision and its request, or raise a `StreamFtrlError` that names the cause.

        If it names its impressions, its `rewards` are what a click on each would earn.
        """
        if isinstance(record, str):
            record = record.encode(errors="surrogatepass")
        decision, request = _of_json(record) if isinstance(record, bytes) else self._of_dict(record)
        _check(decision, "impression_ids" if self._id_parts else "rewards")
        if self._id_parts:
            decision.rewards = decision.click_values or [1.0] * len(decision.chosen)
            self._refuse_repeats(decision.impression_ids or [])
        return decision, request

    def keys(self, decisions: Sequence[Decision]) -> Keys:
        """Read the times and the ids of a batch, in any form that an event's may have."""
        counts = [len(decision.chosen) for decision in decisions]
        any_id = [0] * self._id_parts if self._id_parts > 1 else 0
        timed = self._decode([{"id": any_id, "time": each.timestamp} for each in decisions])
        times = np.where(timed.parse_errors, NO_TIME, timed.times)
        errors = {
            row: "it has no `timestamp` in epoch time or ISO 8601"
            for row in np.flatnonzero(times == NO_TIME).tolist()
            if self._id_parts or decisions[row].timestamp is not None
        }
        if not self._id_parts:
            return Keys(times, np.zeros(sum(counts), np.uint64), errors)
        ids = [each for decision in decisions for each in decision.impression_ids or []]
        named = self._decode([{"id": each, "time": 0} for each in ids])
        rows = np.arange(len(decisions)).repeat(counts)[named.parse_errors == ParseError.BAD_ID]
        errors |= dict.fromkeys(rows.tolist(), "an impression's id does not fit impressions.id")
        return Keys(times, named.ids, errors)

    def _decode(self, events: list[dict[str, Any]]) -> Events:
        texts = Blobs.of(list(map(msgspec.json.encode, events)))
        return self._decoder.decode(Records.of(texts), wall_time())

    def _of_dict(self, record: Any) -> tuple[Decision, Blobs | bytes]:
        if not isinstance(record, Mapping):
            raise StreamFtrlError(f"it is a {type(record).__name__}, and not a dict or its JSON")
        if "context" not in record:
            raise StreamFtrlError("it has no `context`")
        members = {name: record[name] for name in Decision.__struct_fields__ if name in record}
        decision = _decoded(_DECISION, to_json(members))
        try:
            request, _ = self._requests.request_or_event(
                record["context"], record.get("candidates")
            )
        except TypeError:
            raise StreamFtrlError("its `candidates` are not a list or a table") from None
        return decision, request

    def _refuse_repeats(self, ids: Sequence[msgspec.Raw]) -> None:
        """Refuse a decision that was logged twice, whose clicks would count twice."""
        key = hash(tuple(map(bytes, ids)))
        if ids and key in self._seen_ids:
            raise StreamFtrlError("an earlier decision has the same `impression_ids`")
        self._seen_ids.add(key)


def _of_json(text: bytes) -> tuple[Decision, Blobs | bytes]:
    line = _decoded(_LINE, without_nan(text).removeprefix(BOM_UTF8))
    check_context(context := bytes(line.context))
    return line, context if line.candidates is None else Blobs.of([context, *line.candidates])


def _decoded(decoder: msgspec.json.Decoder[Any], text: bytes) -> Any:
    """Decode a decision. The cause of an error is the same for all that have the same fault."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        cause = str(error).replace("Object missing required field", "it has no")
        raise StreamFtrlError(re.sub(r"\$\.|\[\d+\]", "", cause[0].lower() + cause[1:])) from None
    except (ValueError, RecursionError):
        raise StreamFtrlError("it is not valid JSON") from None


def _check(decision: Decision, outcome: str) -> None:
    """Refuse members that do not fit each other, or that no policy could have logged."""
    if getattr(decision, outcome) is None:
        raise StreamFtrlError(f"it has no `{outcome}`")
    for name in ("propensities", "place_propensities", "click_values", outcome):
        values: Sized | None = getattr(decision, name)
        if values is not None and len(values) != len(decision.chosen):
            raise StreamFtrlError(f"its `{name}` are not one for each of `chosen`")
    for propensity in decision.propensities + (decision.place_propensities or []):
        if not 0 < propensity <= 1:
            raise StreamFtrlError("a propensity is outside (0, 1]")
        if propensity < _LEAST_PROPENSITY:
            raise StreamFtrlError("a propensity is too small for a choice that was made")
    if len(set(decision.chosen)) < len(decision.chosen):
        raise StreamFtrlError("`chosen` has a candidate twice")
    for reward in (decision.rewards or []) + (decision.click_values or []):
        if abs(reward) > _LARGEST_REWARD:
            raise StreamFtrlError("a reward is too large")
