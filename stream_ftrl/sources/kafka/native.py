"""Takes a consumer's messages from librdkafka into columns, with no Python object for each.

It calls the library that confluent-kafka has loaded, as `Consumer.consume` does. Two things that
it uses are private to confluent-kafka, which is why its version has an upper bound: a client's
first member is its `rd_kafka_t *`, and a call that may run callbacks stands between
`CallState_begin` and `CallState_end`.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Consumer, KafkaError, cimpl
from llvmlite import binding
from numba.core import types
from numba.extending import intrinsic

from stream_ftrl.batches import Blobs, BufferPool, Bytes, Ints, Records
from stream_ftrl.kernels import inline, kernel

PART = 1024  # messages are taken apart a few at a time, while they are in the cache
_SCHEMA_HEADER = b"__value_schema_id"
_HANDLE = object.__basicsize__
# Where the members of `rd_kafka_message_t` are, on a 64-bit machine.
_ERROR, _TOPIC, _PARTITION, _VALUE, _VALUE_SIZE, _KEY, _KEY_SIZE, _OFFSET = range(0, 64, 8)
_LIBRARY = ctypes.CDLL(cimpl.__file__)  # also finds what it links to


class Notice(NamedTuple):
    """An error, or the end of a partition."""

    error: KafkaError
    slot: int
    offset: int


class _Columns(NamedTuple):
    errors: Ints
    slots: Ints
    offsets: Ints
    timestamps: Ints
    key_starts: Ints
    value_starts: Ints
    value_ends: Ints


class _Request(NamedTuple):
    consumer: int
    topics: Bytes
    """A row for each name, ending in zeros."""
    keys: bool
    header: Bytes
    """The name of a header whose bytes go in front of the value. Empty for none."""
    patience_ms: int
    most_in_a_slot: int


class _Room(NamedTuple):
    messages: Ints
    counts: Ints
    progress: Any
    call_state: Ints
    answers: Ints
    """For what librdkafka returns through pointers."""


_PROGRESS = np.dtype([(name, "i8") for name in ("rows", "bytes", "taken", "copied", "needed")])


class BatchReader:
    """For one thread, which also is the one that closes the consumer."""

    def __init__(self, consumer: Consumer, topics: list[str], keys: bool) -> None:
        self._consumer, self._keys = consumer, keys
        names = np.array(topics, f"S{max(map(len, topics)) + 1}")
        self._topics = names.view(np.uint8).reshape(len(topics), -1)
        self._messages = np.empty(PART, np.int64)
        self._buffer_pool, self._bytes = BufferPool(np.uint8), 4096

    def read(
        self, timeout: float, parts: int, slots: int, most_in_a_slot: int, schema_headers: bool
    ) -> tuple[Records, list[Notice]]:
        """Records, with slots for partitions. No part follows one in which a slot got its most."""
        if not ctypes.c_void_p.from_address(id(self._consumer) + _HANDLE).value:
            raise RuntimeError("the consumer is closed")
        header = np.frombuffer(_SCHEMA_HEADER + b"\0" if schema_headers else b"", np.uint8)
        limits = int(1000 * timeout), most_in_a_slot
        request = _Request(id(self._consumer), self._topics, self._keys, header, *limits)
        progress, (call_state, answers) = np.zeros(1, _PROGRESS), np.zeros((2, 16), np.int64)
        room = _Room(self._messages, np.zeros(slots, np.int64), progress, call_state, answers)
        table = np.empty((len(_Columns._fields), parts * PART), np.int64)
        data = self._buffer_pool.empty(self._bytes)
        while needed := _read(request, room, _Columns(*table), data):
            used = progress["bytes"][0]
            data, old = self._buffer_pool.empty(2 * needed), data
            data[:used] = old[:used]
        rows, used = int(progress["rows"][0]), int(progress["bytes"][0])
        self._bytes = max(used, self._bytes - self._bytes // 64)
        # A small batch that is kept must not hold the room of a full one.
        data = data[:used].copy() if 8 * used < len(data) else data[:used]
        data.flags.writeable = False
        found = _Columns(*(table if rows == parts * PART else table[:, :rows].copy()))
        keys = Blobs(data, found.key_starts, found.value_starts)
        values = Blobs(data, found.value_starts, found.value_ends)
        records = Records(found.slots, found.offsets, found.timestamps, keys, values)
        notices = [
            Notice(
                KafkaError(int(found.errors[row]), values.item(row).decode(errors="replace")),
                int(found.slots[row]),
                int(found.offsets[row]),
            )
            for row in np.flatnonzero(found.errors).tolist()
        ]
        return records.take(found.errors == 0) if notices else records, notices


def _function(name: str, arguments: int, result: Any = types.int64) -> Any:
    """A C function for kernels. Pointers are passed as numbers."""
    symbol = f"native_{name}"  # LLVM has its own idea of the types of some
    binding.add_symbol(symbol, ctypes.cast(_LIBRARY[name], ctypes.c_void_p).value)
    return types.ExternalFunction(symbol, result(*[types.int64] * arguments))


_release_gil = _function("CallState_begin", 2, types.void)
_regain_gil = _function("CallState_end", 2, types.int32)
_get_queue = _function("rd_kafka_queue_get_consumer", 1)
_destroy_queue = _function("rd_kafka_queue_destroy", 1, types.void)
_consume = _function("rd_kafka_consume_batch_queue", 4)
_destroy_message = _function("rd_kafka_message_destroy", 1, types.void)
_timestamp = _function("rd_kafka_message_timestamp", 2)
_error_text = _function("rd_kafka_message_errstr", 1)
_get_headers = _function("rd_kafka_message_headers", 2, types.int32)
_get_last_header = _function("rd_kafka_header_get_last", 4, types.int32)
_topic_name = _function("rd_kafka_topic_name", 1)
_memcpy, _strlen = _function("memcpy", 3), _function("strlen", 1)
_strcmp = _function("strcmp", 2, types.int32)


def _load_word(_typing: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()))

    return types.int64(types.int64), generate


def _raise_unless(_typing: Any, fine: Any) -> Any:
    """Raises the exception that Python already has."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        with builder.if_then(builder.not_(arguments[0]), likely=False):
            context.call_conv.return_exc(builder)

    return types.void(types.boolean), generate


_load, _check = intrinsic(_load_word), intrinsic(_raise_unless)


@inline
def _address(array: Any, at: int) -> int:
    return int(np.int64(array.ctypes.data) + at * array.strides[0])


@inline
def _slot(request: _Request, message: int) -> int:
    count, topic, number = len(request.topics), _load(message + _TOPIC), 0
    while topic and number < count - 1:
        if _strcmp(_topic_name(topic), _address(request.topics, number)) == 0:
            break
        number += 1
    return int(np.int32(_load(message + _PARTITION)) * count + number)


@inline
def _header(request: _Request, answers: Ints, message: int) -> tuple[int, int]:
    """Its address and size."""
    headers, found, size = _address(answers, 0), _address(answers, 1), _address(answers, 2)
    if _get_headers(message, headers) or _get_last_header(
        answers[0], _address(request.header, 0), found, size
    ):
        return 0, 0
    return answers[1], answers[2]


@inline
def _append(data: Bytes, at: int, address: int, size: int) -> int:
    if size:
        _memcpy(_address(data, at), address, size)
    return at + size


@inline
def _copy(request: _Request, room: _Room, columns: _Columns, data: Bytes, message: int) -> bool:
    """False if `data` is too small."""
    progress, error = room.progress[0], np.int32(_load(message + _ERROR))
    value, value_size = _load(message + _VALUE), _load(message + _VALUE_SIZE)
    key_size = _load(message + _KEY_SIZE) if request.keys and not error else 0
    header = header_size = 0
    if error:
        value = _error_text(message)
        value_size = _strlen(value)
    elif len(request.header) and value:  # a tombstone stays empty
        header, header_size = _header(request, room.answers, message)
    row, at = progress.rows, progress.bytes
    if at + key_size + header_size + value_size > len(data):
        progress.needed = at + key_size + header_size + value_size
        return False
    slot = _slot(request, message)
    if not error and 0 <= slot < len(room.counts):
        room.counts[slot] += 1
    columns.errors[row], columns.slots[row] = error, slot
    columns.offsets[row], columns.timestamps[row] = _load(message + _OFFSET), _timestamp(message, 0)
    columns.key_starts[row] = at
    columns.value_starts[row] = at = _append(data, at, _load(message + _KEY), key_size)
    at = _append(data, _append(data, at, header, header_size), value, value_size)
    columns.value_ends[row], progress.bytes, progress.rows = at, at, row + 1
    return True


@inline
def _wants_more(request: _Request, room: _Room, columns: _Columns) -> bool:
    progress = room.progress[0]
    for count in room.counts:
        if count >= request.most_in_a_slot:
            return False
    return bool(progress.taken == PART and progress.rows < len(columns.slots))


@kernel
def _read(request: _Request, room: _Room, columns: _Columns, data: Bytes) -> int:
    """0 when done. Otherwise, call it again with more `data`: at least this many bytes."""
    progress, state = room.progress[0], _address(room.call_state, 0)
    first, progress.needed = progress.taken == 0, 0
    _release_gil(request.consumer, state)
    queue = _get_queue(_load(request.consumer + _HANDLE))
    while not progress.needed:
        if progress.copied < progress.taken:
            if _copy(request, room, columns, data, room.messages[progress.copied]):
                _destroy_message(room.messages[progress.copied])
                progress.copied += 1
        elif first or _wants_more(request, room, columns):
            timeout = request.patience_ms if first else 0
            progress.taken = _consume(queue, timeout, _address(room.messages, 0), PART)
            first, progress.copied = False, 0
        else:
            break
    _destroy_queue(queue)
    fine = _regain_gil(request.consumer, state) != 0
    if not fine:  # a callback or a signal handler has raised
        for rest in range(progress.copied, progress.taken):
            _destroy_message(room.messages[rest])
    _check(fine)
    return int(progress.needed)


_read.targetoptions["nogil"] = False  # type: ignore[attr-defined]  # it lets go of the GIL itself
