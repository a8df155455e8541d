"""What checkpoints and weights rely on. The log in memory and real Kafka both keep it."""

import numpy as np
import pytest

from stream_ftrl.errors import DamagedError
from stream_ftrl.snapshots.log import CHUNK_BYTES, backwards, read_chunks, write_chunks
from stream_ftrl.sources.kafka.writer import Writer
from tests.snapshots.memory_log import MemoryLog


@pytest.fixture(params=["memory", "kafka"])
def log(request, unique_name):
    if request.param == "memory":
        yield MemoryLog()
    else:
        with Writer(request.getfixturevalue("broker").properties, unique_name) as writer:
            yield writer.log(f"{unique_name}.checkpoints")


def test_entries_are_read_back_in_order_from_any_offset(log):
    assert log.bounds()[0] == 0
    assert log.append([]) == []
    assert list(log.read(0, 10)) == []
    pairs = [(b"%d" % (n % 7), None if n % 5 == 0 else b"v" * (n % 3)) for n in range(40)]
    offsets = [at for start in range(0, 40, 8) for at in log.append(pairs[start : start + 8])]
    first, stop = log.bounds()
    assert offsets == sorted(set(offsets))
    assert first <= offsets[0] <= offsets[-1] < stop
    entries = [(at, *pair) for at, pair in zip(offsets, pairs, strict=True)]
    assert list(log.read(first, stop + 100)) == entries
    assert list(log.read(offsets[7] + 1, offsets[20])) == entries[8:20]
    assert list(backwards(log, first, stop)) == entries[::-1]


@pytest.mark.parametrize("size", [1, CHUNK_BYTES, 2 * CHUNK_BYTES + 5])
def test_a_file_comes_back_whole_or_is_refused(log, size):
    data = np.random.default_rng(size).bytes(size)
    parts = [memoryview(data)[:3], memoryview(data)[3:]]
    offsets, *checks = write_chunks(log, b"chunk/%d".__mod__, parts)
    log.append([(b"other", b"x")])
    keys = [b"chunk/%d" % index for index in range(len(offsets))]
    stored = {key: value for _, key, value in log.read(*log.bounds())}
    assert len(keys) == -(-size // CHUNK_BYTES)
    assert read_chunks(stored.items(), keys, *checks).tobytes() == data

    flipped = bytes([stored[keys[0]][0] ^ 1]) + stored[keys[0]][1:]
    for value, harm in ((flipped, "checksum"), (None, "missing"), (flipped + b"x", "missing")):
        with pytest.raises(DamagedError, match=harm):
            read_chunks((stored | {keys[0]: value}).items(), keys, *checks)
