"""Cuts an impression down to what a trainer reads of it, and checks that trainers need no more.

`Trimmer` chooses values on the scanner's tape by the hasher's own rules, and copies the chosen
ones. What is left hashes as the whole did, and has the same parse error if it has one.

A trimmed example carries the tag of its `StoredFields`, and the `frames.MARK` record that ends its
transaction lists them. From those, `FieldCheck` finds the fields that a trainer would miss.
"""

import logging
import zlib
from typing import NamedTuple, Self

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints, Records
from stream_ftrl.config.events import POSITION
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.canonical import NOWHERE, new_text
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, FieldRules
from stream_ftrl.events.parse_errors import MAX_NAME_BYTES, MAX_RECORD_BYTES
from stream_ftrl.events.paths import (
    array_in,
    element_at,
    first_field,
    member_at,
    new_stack,
    next_field,
    packed,
)
from stream_ftrl.events.row import hash_name, holds_fields, is_name_too_long, is_read, rule_of
from stream_ftrl.events.scanner import (
    ARRAY,
    OBJECT,
    POINT,
    STRING,
    TO_CLOSING,
    Tape,
    new_tape,
    peek,
    scan,
)
from stream_ftrl.join.workers import frames
from stream_ftrl.kernels import byte, copy_bytes, inline, kernel, subroutine
from stream_ftrl.sources.kafka.log import TopicLog

log = logging.getLogger(__name__)

_DROPPED, _PASSED, _KEPT = range(3)
"""What becomes of a node. A path only goes through what is PASSED, so such a value is written as 0
unless it holds more."""
_COMMA = ord(",")
_COLON = ord(":")
_EQUALS = ord("=")
_OPEN_ARRAY = ord("[")
_CLOSE_ARRAY = ord("]")
_BLANK = ord("0")
_NOT_JSON = ord("?")  # all that is stored of a record that the scanner refuses


def own_paths(settings: Settings) -> list[str]:
    """What a trainer reads of an event beside its features."""
    events = settings.impressions
    paths = [*events.id_parts, events.request_id, events.logged_prediction]
    if events.arm:
        paths += events.arm, settings.experiment.unit
    return [path for path in paths if path and not path.startswith("$")]


def check_unit_is_named(settings: Settings) -> None:
    """Refuse trimmed examples for an experiment whose unit must be found among all the fields."""
    if settings.impressions.arm and not settings.experiment.unit:
        raise SettingsError(
            "impressions.arm needs the id that arms are split by, which workers may trim from "
            "their examples. Set experiment.unit to its path, or give the workers "
            "`examples.fields: all`."
        )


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
            partition = int(records.partitions[row])
            self._stored[tag] = self._listed_after(partition, int(records.offsets[row]))

    def check(self, events: Blobs) -> None:
        """Each must still follow its header."""
        headers, _ = frames.read_headers(
            events._replace(starts=events.starts - frames.HEADER.itemsize)
        )
        for tag in set(np.flatnonzero(np.bincount(headers["item"])).tolist()) - self._passed:
            if not self._tolerant:
                check_unit_is_named(self._settings)
            if lacking := {n for each in self._wanted for n in self._stored[tag].lacks(each)}:
                topic = self._settings.topic("examples")
                names = ", ".join(map(repr, sorted(lacking)))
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


class _Work(NamedTuple):
    tape: Tape
    fates: Bytes
    """What becomes of each node of the tape."""
    text: Bytes
    name: Bytes
    stack: Ints
    """For `paths.next_field`. Then `_write` keeps in it, for each open container, the node after it
    and its closing bracket."""


class Trimmer:
    """Trims impressions, for one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        check_unit_is_named(settings)
        self._rules = FieldRules.of(FeatureSpec.of(settings), {})
        self._paths = packed(own_paths(settings))
        tape = new_tape(MAX_RECORD_BYTES)
        self._work = _Work(
            tape=tape,
            fates=np.empty(len(tape), np.uint8),
            text=new_text(MAX_RECORD_BYTES),
            name=np.empty(MAX_NAME_BYTES + 1, np.uint8),
            stack=new_stack(),
        )

    def trim(self, values: Blobs) -> Blobs:
        out = np.empty(int((values.ends - values.starts).sum()) + values.size, np.uint8)
        bounds = np.zeros(values.size + 1, np.int64)
        _trim(values, self._rules, self._paths, self._work, out, bounds)
        out.flags.writeable = False
        return Blobs(out, bounds[:-1], bounds[1:])


@kernel
def _trim(
    values: Blobs, rules: FieldRules, paths: Blobs, work: _Work, out: Bytes, bounds: Ints
) -> None:
    data, tape = values.data, work.tape
    for row in range(len(values.starts)):
        if scan(data, values.starts[row], values.ends[row], tape):
            out[bounds[row]], bounds[row + 1] = _NOT_JSON, bounds[row] + 1
            continue
        for at in range(tape[0].after):
            work.fates[at] = _DROPPED
        for number in range(len(paths.starts)):
            path = paths.data[paths.starts[number] : paths.ends[number]]
            _keep(work, _follow(data, work, 0, path))
        root = _follow(data, work, 0, rules.path)
        if root != NOWHERE and tape[root].kind == OBJECT:
            _keep_fields(data, work, root, rules)
            _keep_reached(data, work, root, rules)
        bounds[row + 1] = _write(data, work, out, bounds[row])


@inline
def _keep(work: _Work, at: int) -> None:
    """Keep a value, or a list's items. An object is never a value, so what it holds is not kept."""
    if at != NOWHERE:
        work.fates[at] = _KEPT
        element = at + 1
        while work.tape[at].kind == ARRAY and element < work.tape[at].after:
            work.fates[element] = _KEPT
            element = work.tape[element].after


@subroutine
def _follow(data: Bytes, work: _Work, root: int, path: Bytes) -> int:
    """Return the node that `paths.find` does, and pass through each node on the way.

    A way that leads nowhere stays too, or another might be taken in the trimmed record.
    """
    tape, found, done = work.tape, root, 0
    while found != NOWHERE:
        work.fates[found] = max(work.fates[found], _PASSED)
        if done >= len(path):
            return found
        if tape[found].kind == OBJECT:
            found, done = member_at(data, tape, found, path, done, work.text)
        elif tape[found].kind == ARRAY:
            first = equals = done + (byte(path, done) == _OPEN_ARRAY)
            found, done = element_at(data, tape, found, path, done, work.text)
            while equals < done and byte(path, equals) != _EQUALS:
                equals += 1
            if found != NOWHERE and equals < done:  # the member that the element was chosen by
                _keep(work, member_at(data, tape, found, path[first:equals], 0, work.text)[0])
        else:
            break
        done += peek(path, done, len(path)) == POINT
    return NOWHERE


@subroutine
def _keep_fields(data: Bytes, work: _Work, root: int, rules: FieldRules) -> None:
    """Keep the fields that `row.read_fields` reads."""
    tape = work.tape
    fates = work.fates
    walk = first_field(tape, root)
    while walk.at < walk.stop:
        node = tape[np.uint64(walk.at)]
        if is_name_too_long(node, walk.prefix):
            fates[walk.at] = max(fates[walk.at], _PASSED)  # the name is the parse error
            break
        name, inner_prefix = hash_name(data, node, work.name, walk.prefix)
        rule = rules.rules[rule_of(rules, name)]
        if is_read(node, rule):
            _keep(work, walk.at)
        walk = next_field(tape, walk, work.stack, holds_fields(node, rule), inner_prefix)
    next_staying = tape[root].after  # an object stays only if something in it does
    for at in range(tape[root].after - 1, root, -1):
        if fates[at] or next_staying < tape[at].after:
            fates[at] = max(fates[at], _PASSED)
            next_staying = at


@subroutine
def _keep_reached(data: Bytes, work: _Work, root: int, rules: FieldRules) -> None:
    tape, paths = work.tape, rules.reach_paths
    for reach in rules.reaches:
        end = reach.end if reach.split < 0 else reach.split
        at = _follow(data, work, root, paths[reach.start : end])
        if reach.split < 0:
            _keep(work, at)
        elif at != NOWHERE and tape[at].kind == ARRAY:
            element = at + 1
            while element < tape[at].after:
                item = _follow(data, work, element, paths[reach.split : reach.end])
                if item != NOWHERE:
                    work.fates[item] = _KEPT
                element = tape[element].after


@subroutine
def _write(data: Bytes, work: _Work, out: Bytes, used: int) -> int:
    """Append what stays of the record, which is never longer, and return its end.

    An array's dropped elements become 0, so that none moves.
    """
    tape = work.tape
    stack = work.stack
    at = 0
    depth = 0
    first = True
    while True:
        node = tape[at]
        fate = work.fates[at]
        in_object = depth > 0 and stack[depth - 1, 1] != _CLOSE_ARRAY
        at = node.after if fate == _DROPPED else at + 1
        if fate != _DROPPED or not in_object:
            out[used] = _COMMA
            used += not first
            first = False
            if in_object:
                used = copy_bytes(data, node.name_start - 1, node.name_end + 1, out, used)
                out[used] = _COLON
                used += 1
            if fate != _DROPPED and node.kind >= ARRAY:
                out[used] = byte(data, node.start)
                used += 1
                first = True
                stack[depth, 0] = node.after
                stack[depth, 1] = byte(data, node.start) + TO_CLOSING
                depth += 1
            elif fate == _KEPT:
                quote = node.kind == STRING
                used = copy_bytes(data, node.start - quote, node.end + quote, out, used)
            else:
                out[used] = _BLANK
                used += 1
        while depth and at == stack[depth - 1, 0]:
            depth -= 1
            out[used] = stack[depth, 1]
            used += 1
            first = False
        if not depth:
            return used
