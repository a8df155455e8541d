"""Putting a file together when its chunks come before its manifest, as the weights' do."""

import tracemalloc
import zlib

import numpy as np
import pytest

from stream_ftrl.errors import DamagedError
from stream_ftrl.snapshots.log import CHUNK_BYTES, ChunkAssembler

DATA = np.random.default_rng(0).bytes(2 * CHUNK_BYTES + 5)


def chunks(data):
    starts = range(0, len(data), CHUNK_BYTES)
    return list(enumerate(data[start : start + CHUNK_BYTES] for start in starts))


def assembled(pairs, capacity=0):
    assembler = ChunkAssembler(capacity)
    for index, chunk in pairs:
        assembler.add(index, chunk)
    return assembler.finish(len(DATA), zlib.crc32(DATA))


@pytest.mark.parametrize("left", [0, 7, CHUNK_BYTES + 7, 4 * CHUNK_BYTES])
def test_what_a_crashed_writer_left_is_overwritten(left):
    assert assembled(chunks(b"x" * left) + chunks(DATA)).tobytes() == DATA


def test_a_file_of_known_size_may_come_in_any_order():
    assert assembled(chunks(DATA)[::-1], capacity=len(DATA)).tobytes() == DATA


@pytest.mark.parametrize("lost", range(3))
def test_a_lost_chunk_is_noticed(lost):
    with pytest.raises(DamagedError, match="chunks are missing"):
        assembled(pair for pair in chunks(DATA) if pair[0] != lost)


def test_it_holds_no_more_than_the_file_whatever_an_index_says():
    pairs = [(10**12, b"x"), *chunks(DATA)]
    tracemalloc.start()
    try:
        file = assembled(pairs)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert file.tobytes() == DATA
    assert held < 1.1 * len(DATA)
