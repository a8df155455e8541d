"""Which fields workers have stored, and whether a trainer reads others.

A trimmed example carries a tag, and the mark that ends its transaction lists the fields.
"""

import logging
import zlib
from typing import Self

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.config.events import POSITION
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.paths import array_in
from stream_ftrl.join import frames
from stream_ftrl.kafka.log import TopicLog

log = logging.getLogger(__name__)


def own_paths(settings: Settings) -> list[str]:
    """What a trainer reads of an event beside its features."""
    events = settings.impressions
    paths = (*events.id_parts, events.request_id, events.logged_prediction)
    return [path for path in paths if path and not path.startswith("$")]


class StoredFields(msgspec.Struct, frozen=True):
    path: str
    fields: list[str]
    ignored: list[str]
    others: list[str]

    @classmethod
    def of(cls, settings: Settings) -> Self:
        spec = FeatureSpec.of(settings)
        read = {part for field in spec.fields.values() for part in field.of}
        read |= {n for n, field in spec.fields.items() if field.kind != "ignore" and not field.of}
        ignored = {name for name, field in spec.fields.items() if field.kind == "ignore"}
        ignored |= {array for name in read | ignored if (array := array_in(name))}
        return cls(spec.path, sorted(read), sorted(ignored - read), own_paths(settings))

    @property
    def tag(self) -> int:
        return 1 + zlib.crc32(msgspec.json.encode(self)) % 0xFFFF

    def lacks(self, wanted: "StoredFields") -> list[str]:
        if wanted.path != self.path:
            return [wanted.path]
        names = [*wanted.fields, *self.ignored]  # the second, for a trainer's "*"
        lacking = [name for name in names if wanted._has(name) and not self._has(name)]
        return sorted({*lacking, *set(wanted.others) - set(self.others)})

    def _has(self, name: str) -> bool:
        if name == ALL_OTHERS or array_in(name) or name.endswith(POSITION):
            return name in self.fields
        if any(f"{name}.".startswith(f"{ignored}.") for ignored in self.ignored):
            return False
        return name in self.fields or ALL_OTHERS in self.fields


class FieldCheck:
    def __init__(self, settings: Settings, tolerant: bool) -> None:
        self._settings, self._tolerant = settings, tolerant
        self._wanted = [StoredFields.of(settings)]
        self._stored: dict[int, StoredFields] = {}
        self._passed = {frames.WHOLE}

    def also_for(self, settings: Settings) -> None:
        self._wanted.append(StoredFields.of(settings))

    def note(self, records: Records) -> None:
        """Look up what each new tag stands for."""
        headers, framed = frames.read_headers(records.values)
        tags = headers["item"] * (framed & (headers["kind"] < frames.MARK))
        for tag in set(np.flatnonzero(np.bincount(tags)).tolist()) - {frames.WHOLE, *self._stored}:
            row = int(np.argmax(tags == tag))
            place = int(records.partitions[row]), int(records.offsets[row])
            self._stored[tag] = self._listed_after(*place)

    def check(self, events: Blobs) -> None:
        """Each must still follow its header."""
        headers, _ = frames.read_headers(
            events._replace(starts=events.starts - frames.HEADER.itemsize)
        )
        for tag in set(np.flatnonzero(np.bincount(headers["item"])).tolist()) - self._passed:
            if lacking := {n for each in self._wanted for n in self._stored[tag].lacks(each)}:
                topic, names = (
                    self._settings.topic("examples"),
                    ", ".join(map(repr, sorted(lacking))),
                )
                problem = f"the workers have written examples to {topic} without {names}"
                if not self._tolerant:
                    raise SettingsError(
                        f"{problem}. Give the workers these settings, or `examples.fields: all`. "
                        "Then begin after those examples, or start `train` once with --accept-gap "
                        "to learn them as they are."
                    )
                log.warning("%s. They are learnt as they are.", problem)
            self._passed.add(tag)

    def _listed_after(self, partition: int, offset: int) -> StoredFields:
        topic = self._settings.topic("examples")
        with TopicLog(self._settings.client, topic, partition=partition) as examples:
            for entry in examples.read(offset, examples.bounds()[1]):
                if listed := frames.fields_in_mark(entry.value or b""):
                    return msgspec.json.decode(listed, type=StoredFields)
        raise StreamFtrlError(
            f"no mark says which fields were stored at {topic}, partition {partition}, "
            f"offset {offset}."
        )
