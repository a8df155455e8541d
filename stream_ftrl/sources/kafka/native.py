"""Takes a consumer's messages from librdkafka into columns, with no Python object for each.

A kernel calls the librdkafka that confluent-kafka has loaded, as `Consumer.consume` does. It takes
a *part* of the consumer's queue at a time, copies the messages' keys and values into one buffer
and their numbers into columns, and frees them. A kernel cannot allocate, so when the buffer is full
it returns, and is called again with a larger one.

A read ends at a number of bytes. But a message's size is known only once it is taken, and none can
be put back. So a part has only as many messages as would fit if each were the largest seen lately.

This is the only module that uses what is private to confluent-kafka, whose version therefore has
an upper bound:

- A consumer's first member is its *handle*, librdkafka's `rd_kafka_t *`. It is null once closed.
- A call that may run callbacks stands between `CallState_begin` and `CallState_end`.
- librdkafka looks up `fetch.max.bytes` for each request, so that can be changed while it runs.

`check_layout` tests the first, and that those functions exist, before any pointer is followed.
Their signatures cannot be tested from here: read them before you raise the bound.
"""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

import confluent_kafka
import numpy as np
from confluent_kafka import Consumer, KafkaError, cimpl
from llvmlite import binding
from numba.core import types
from numba.extending import intrinsic

from stream_ftrl.batches import Blobs, Bytes, Ints, Records
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.kernels import inline, kernel

WORKING_VERSIONS = ">=2.15,<2.17"  # of confluent-kafka, as in pyproject.toml
READ_RECORDS = 32_768
READ_BYTES = 12 * 2**20
"""A read ends at whichever of these it reaches first."""
RECORD_OVERHEAD = 100  # bytes that a record takes in the join's queue, beside its key and value
_LARGEST_PART = 256  # messages are taken apart a few at a time, while they are in the cache
_AWAITED_RECORDS = 4 * _LARGEST_PART  # so that steady traffic does not come in tiny batches
_SCHEMA_HEADER = b"__value_schema_id"
_FIRST_BUFFER_BYTES = 4096
_CALL_STATE_WORDS = 16  # several times the size of confluent-kafka's `CallState`

_LIBRARY = ctypes.CDLL(cimpl.__file__)  # also finds what it links to
_C_FUNCTIONS: dict[str, str] = {}
"""The name of each C function that kernels call, by its symbol in LLVM."""
_HANDLE = object.__basicsize__
"""Where a consumer's first member is."""

# Where the members of `rd_kafka_message_t` are, on a 64-bit machine. librdkafka makes this public.
_ERROR = 0
_TOPIC = 8
_PARTITION = 16
_VALUE = 24
_VALUE_SIZE = 32
_KEY = 40
_KEY_SIZE = 48
_OFFSET = 56

_PROGRESS = np.dtype(
    [
        ("rows", "i8"),  # filled in the columns
        ("bytes", "i8"),  # filled in the buffer
        ("fullest", "i8"),  # the bytes of the slot that has got most
        ("largest", "i8"),  # the bytes of the largest record
        ("emptied", "i8"),  # how many of the paused partitions' own queues
        ("asked", "i8"),  # how many messages the current part was to have
        ("taken", "i8"),  # how many it has
        ("copied", "i8"),  # how many of those are done
        ("needed", "i8"),  # the size that the buffer must have to go on, or 0
    ]
)


class Notice(NamedTuple):
    """An error, or the end of a partition."""

    error: KafkaError
    slot: int
    offset: int


class _Request(NamedTuple):
    """What one read is to do."""

    consumer: int
    """The address of the Python object."""
    topics: Bytes
    """A row for each name, ending in zeros."""
    keys: bool
    header: Bytes
    """The name of a header whose bytes go in front of the value. Empty for none."""
    timeout_ms: int
    slot_bytes: int
    """The read ends once a slot has got so many."""
    largest: int
    """The bytes of the largest record of the read before."""
    paused: Ints
    """The slots that are not read for now."""


class _Scratch(NamedTuple):
    """The working memory of one read."""

    messages: Ints
    """The addresses of the current part's messages."""
    slot_bytes: Ints
    """How many each slot has got."""
    progress: Any
    """One row of `_PROGRESS`."""
    call_state: Ints
    results: Ints
    """For the three things that librdkafka returns through pointers in `_header`."""


class _Columns(NamedTuple):
    """A row for each message. A key ends where its value starts. An error's value is its text."""

    errors: Ints
    slots: Ints
    offsets: Ints
    timestamps: Ints
    key_starts: Ints
    value_starts: Ints
    value_ends: Ints


class BatchReader:
    """Reads a consumer in batches. One thread at a time may read it, or close it."""

    def __init__(self, consumer: Consumer, topics: list[str], keys: bool) -> None:
        check_layout(type(consumer))  # type: ignore[arg-type]  # a class is hashable
        self._consumer = consumer
        self._keys = keys
        names = np.array(topics, f"S{max(map(len, topics)) + 1}")
        self._topics = names.view(np.uint8).reshape(len(topics), -1)
        self._messages = np.empty(_LARGEST_PART, np.int64)
        self._largest = MAX_RECORD_BYTES
        self._buffer_bytes = _FIRST_BUFFER_BYTES

    def read(
        self, timeout: float, slots: int, slot_bytes: int, paused: Ints, schema_headers: bool
    ) -> tuple[Records, list[Notice]]:
        """Return a batch of records, with slots as their partitions, and any notices.

        It waits up to `timeout` seconds for the first part to fill, and briefly for a few more. No
        part follows one in which any of the `slots` slots reached `slot_bytes`, with overheads.
        It frees what was fetched for the `paused` slots.
        """
        if not _handle_of(self._consumer):
            raise RuntimeError("the consumer is closed")
        request = _Request(
            consumer=id(self._consumer),
            topics=self._topics,
            keys=self._keys,
            header=np.frombuffer(_SCHEMA_HEADER + b"\0" if schema_headers else b"", np.uint8),
            timeout_ms=int(1000 * timeout),
            slot_bytes=slot_bytes,
            largest=self._largest,
            paused=paused,
        )
        found, data = self._consume(request, slots)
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
        if notices:
            records = records.take(found.errors == 0)
        return records, notices

    def limit_fetches(self, size: int) -> None:
        """Ask each broker for no more than so many bytes at a time. It gives at least one batch."""
        settings_of = _LIBRARY["rd_kafka_conf"]
        settings_of.restype = ctypes.c_void_p
        settings = ctypes.c_void_p(settings_of(ctypes.c_void_p(_handle_of(self._consumer))))
        no_message = None, ctypes.c_size_t(0)
        _LIBRARY["rd_kafka_conf_set"](settings, b"fetch.max.bytes", b"%d" % size, *no_message)

    def _consume(self, request: _Request, slots: int) -> tuple[_Columns, Bytes]:
        """Run the kernel, growing its buffer as it asks. Return the columns and bytes it filled."""
        progress = np.zeros(1, _PROGRESS)
        scratch = _Scratch(
            messages=self._messages,
            slot_bytes=np.zeros(slots, np.int64),
            progress=progress,
            call_state=np.zeros(_CALL_STATE_WORDS, np.int64),
            results=np.zeros(3, np.int64),
        )
        table = np.empty((len(_Columns._fields), READ_RECORDS), np.int64)
        data = np.empty(self._buffer_bytes * 5 // 4, np.uint8)
        while needed := _read(request, scratch, _Columns(*table), data):
            filled = data[: progress["bytes"][0]]
            data = np.empty(2 * needed, np.uint8)
            data[: len(filled)] = filled
        rows = int(progress["rows"][0])
        used = int(progress["bytes"][0])
        self._largest = int(progress["largest"][0]) or self._largest
        # The next buffer grows at once, and shrinks slowly.
        self._buffer_bytes = max(used, self._buffer_bytes - self._buffer_bytes // 64)
        # The join keeps the batch and counts its bytes, so it must not hold much more than those.
        data = data[:used].copy() if 3 * used < 2 * len(data) else data[:used]
        data.flags.writeable = False
        if rows < READ_RECORDS:
            table = table[:, :rows].copy()
        return _Columns(*table), data


@cache
def check_layout(consumer_type: type[Consumer]) -> None:
    """Raise unless the kernel can read such consumers, and give it its C functions. Runs once."""
    try:
        for symbol, name in _C_FUNCTIONS.items():
            binding.add_symbol(symbol, ctypes.cast(_LIBRARY[name], ctypes.c_void_p).value)
        fits = _starts_with_handle(consumer_type)
    except AttributeError:  # a C function is missing
        fits = False
    if not fits:
        raise StreamFtrlError(
            f"confluent-kafka {confluent_kafka.__version__} is not laid out as stream-ftrl needs. "
            f"Install a version that works: pip install 'confluent-kafka{WORKING_VERSIONS}'"
        )


def _starts_with_handle(consumer_type: type[Consumer]) -> bool:
    """Return whether a trial consumer's first member leads to its name, and is null once closed.

    The member may be any number, so it is never followed: `rd_kafka_name` only adds an offset to
    it, and the operating system does the reading. The consumer has no brokers to connect to.
    """
    if consumer_type.__basicsize__ < _HANDLE + ctypes.sizeof(ctypes.c_void_p):
        return False
    name_of = _LIBRARY["rd_kafka_name"]
    name_of.argtypes = [ctypes.c_void_p]
    name_of.restype = ctypes.c_size_t
    name = "stream-ftrl.layout"
    trial = consumer_type({"client.id": name, "group.id": name, "log_level": 0})
    found = _read_memory(name_of(_handle_of(trial)), len(name))
    trial.close()
    return found == name.encode() and not _handle_of(trial)


def _handle_of(consumer: Consumer) -> int:
    return ctypes.c_size_t.from_address(id(consumer) + _HANDLE).value


def _read_memory(address: int, size: int) -> bytes | None:
    """Return the bytes at an address, or None. They go through a pipe, which cannot segfault."""
    reading, writing = os.pipe()
    try:
        written = os.write(writing, (ctypes.c_char * size).from_address(address))
        return os.read(reading, written)
    except OSError:
        return None
    finally:
        os.close(reading)
        os.close(writing)


def _function(name: str, arguments: int, result: Any = types.int64) -> Any:
    """Declare a C function for kernels, which `check_layout` finds. Pointers pass as numbers."""
    symbol = f"native_{name}"  # LLVM has its own idea of the types of some
    _C_FUNCTIONS[symbol] = name
    return types.ExternalFunction(symbol, result(*[types.int64] * arguments))


_release_gil = _function("CallState_begin", 2, types.void)
_regain_gil = _function("CallState_end", 2, types.int32)
_get_queue = _function("rd_kafka_queue_get_consumer", 1)
_get_partition_queue = _function("rd_kafka_queue_get_partition", 3)
_destroy_queue = _function("rd_kafka_queue_destroy", 1, types.void)
_consume_batch = _function("rd_kafka_consume_batch_queue", 4)
_destroy_message = _function("rd_kafka_message_destroy", 1, types.void)
_timestamp = _function("rd_kafka_message_timestamp", 2)
_error_text = _function("rd_kafka_message_errstr", 1)
_get_headers = _function("rd_kafka_message_headers", 2, types.int32)
_get_last_header = _function("rd_kafka_header_get_last", 4, types.int32)
_topic_name = _function("rd_kafka_topic_name", 1)
_memcpy = _function("memcpy", 3)
_strlen = _function("strlen", 1)
_strcmp = _function("strcmp", 2, types.int32)


def _load_word(_typing: Any, address: Any) -> Any:
    """Return the eight bytes at an address, as a number."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()))

    return types.int64(types.int64), generate


def _raise_pending(_typing: Any, fine: Any) -> Any:
    """Raise the exception that Python already has, unless `fine`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        with builder.if_then(builder.not_(arguments[0]), likely=False):
            context.call_conv.return_exc(builder)

    return types.void(types.boolean), generate


_load = intrinsic(_load_word)
_raise_unless = intrinsic(_raise_pending)


@inline
def _address(array: Any, at: int) -> int:
    """Return the address of `array[at]`."""
    return int(np.int64(array.ctypes.data) + at * array.strides[0])


@inline
def _slot(request: _Request, message: int) -> int:
    """Return the slot of a message's partition, as `source.slot_of` does."""
    count = len(request.topics)
    topic = _load(message + _TOPIC)
    number = 0
    while topic and number < count - 1:  # the last name needs no comparison
        if _strcmp(_topic_name(topic), _address(request.topics, number)) == 0:
            break
        number += 1
    return int(np.int32(_load(message + _PARTITION)) * count + number)


@inline
def _header(request: _Request, results: Ints, message: int) -> tuple[int, int]:
    """Return the address and size of the message's last header of the requested name, or 0s."""
    headers_out = _address(results, 0)
    value_out = _address(results, 1)
    size_out = _address(results, 2)
    if _get_headers(message, headers_out):
        return 0, 0
    if _get_last_header(_load(headers_out), _address(request.header, 0), value_out, size_out):
        return 0, 0
    return _load(value_out), _load(size_out)


@inline
def _append(data: Bytes, at: int, address: int, size: int) -> int:
    """Copy `size` bytes from an address to `data[at:]`, and return where they end."""
    if size:
        _memcpy(_address(data, at), address, size)
    return at + size


@inline
def _copy(
    request: _Request, scratch: _Scratch, columns: _Columns, data: Bytes, message: int
) -> bool:
    """Copy a message into the next row. If `data` is too small, note its need and return False."""
    progress = scratch.progress[0]
    error = np.int32(_load(message + _ERROR))
    value = _load(message + _VALUE)
    value_size = _load(message + _VALUE_SIZE)
    key_size = _load(message + _KEY_SIZE) if request.keys and not error else 0
    header = 0
    header_size = 0
    if error:
        value = _error_text(message)
        value_size = _strlen(value)
    elif len(request.header) and value:  # a tombstone stays empty
        header, header_size = _header(request, scratch.results, message)

    row = progress.rows
    at = progress.bytes
    end = at + key_size + header_size + value_size
    if end > len(data):
        progress.needed = end
        return False

    slot = _slot(request, message)
    if not error and 0 <= slot < len(scratch.slot_bytes):
        size = end - at + RECORD_OVERHEAD
        scratch.slot_bytes[slot] += size
        progress.fullest = max(progress.fullest, scratch.slot_bytes[slot])
        progress.largest = max(progress.largest, size)
    columns.errors[row] = error
    columns.slots[row] = slot
    columns.offsets[row] = _load(message + _OFFSET)
    columns.timestamps[row] = _timestamp(message, 0)
    columns.key_starts[row] = at
    at = _append(data, at, _load(message + _KEY), key_size)
    columns.value_starts[row] = at
    at = _append(data, at, header, header_size)
    at = _append(data, at, value, value_size)
    columns.value_ends[row] = at
    progress.bytes = at
    progress.rows = row + 1
    return True


@inline
def _empty_own_queue(request: _Request, slot: int, messages: Ints) -> int:
    """Free what a paused partition has in its own queue, and return how many messages were taken.

    A fetch that was under way at the pause ends there, and would stay until the partition resumes.
    librdkafka drops those messages when they are asked for. But for a moment after the pause that
    queue still leads to the consumer's, and then it gives another partition's message.
    """
    count = len(request.topics)
    topic = _address(request.topics, slot % count)
    queue = _get_partition_queue(_load(request.consumer + _HANDLE), topic, slot // count)
    if not queue:
        return 0
    taken = _consume_batch(queue, 0, _address(messages, 0), 1)
    _destroy_queue(queue)
    return int(taken)


@inline
def _timeout(request: _Request, progress: Any) -> int:
    """Return how many milliseconds to wait for the next part to fill."""
    if not progress.asked:
        return request.timeout_ms
    return request.timeout_ms // 4 if progress.rows < _AWAITED_RECORDS else 0


@inline
def _next_part(request: _Request, progress: Any) -> int:
    """Return how many messages to take next, or 0 if the queue is empty or the read is full."""
    bytes_left = min(READ_BYTES - progress.bytes, request.slot_bytes - progress.fullest)
    if progress.taken < progress.asked or bytes_left <= 0:
        return 0
    fitting = bytes_left // max(request.largest, progress.largest) + 1
    return int(min(fitting, _LARGEST_PART, READ_RECORDS - progress.rows))


@kernel
def _read(request: _Request, scratch: _Scratch, columns: _Columns, data: Bytes) -> int:
    """Move messages from the consumer's queue into `columns` and `data`.

    Returns 0 when done. Otherwise, call it again with at least that many bytes of `data`.
    """
    progress = scratch.progress[0]
    messages = scratch.messages
    call_state = _address(scratch.call_state, 0)
    progress.needed = 0
    _release_gil(request.consumer, call_state)
    queue = _get_queue(_load(request.consumer + _HANDLE))
    while not progress.needed:
        if progress.copied < progress.taken:
            if _copy(request, scratch, columns, data, messages[progress.copied]):
                _destroy_message(messages[progress.copied])
                progress.copied += 1
            continue
        progress.copied = 0
        if progress.emptied < len(request.paused) and progress.rows < READ_RECORDS:
            progress.taken = _empty_own_queue(request, request.paused[progress.emptied], messages)
            progress.emptied += 1
            continue
        timeout = _timeout(request, progress)
        progress.asked = _next_part(request, progress)
        if not progress.asked:
            progress.taken = 0
            break
        progress.taken = _consume_batch(queue, timeout, _address(messages, 0), progress.asked)
    _destroy_queue(queue)
    fine = _regain_gil(request.consumer, call_state) != 0
    if not fine:  # a callback or a signal handler has raised
        for rest in range(progress.copied, progress.taken):
            _destroy_message(messages[rest])
    _raise_unless(fine)
    return int(progress.needed)


_read.targetoptions["nogil"] = False  # type: ignore[attr-defined]  # it lets go of the GIL itself
