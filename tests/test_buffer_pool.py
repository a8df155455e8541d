import tracemalloc

import numpy as np

from stream_ftrl.batches import BufferPool


def test_memory_is_used_again_only_once_its_last_view_is_gone():
    buffer_pool = BufferPool(np.int64)
    view = buffer_pool.empty(1000).view()[:10]
    view[:] = 7
    other = buffer_pool.empty(1000)
    other[:] = 8
    assert (view == 7).all()
    del view
    decoy = np.zeros(1250, np.int64)  # would take the memory, had it been freed
    assert (buffer_pool.empty(1100)[:10] == 7).all()
    assert not decoy.any()


def test_a_pooled_buffer_of_a_very_different_size_is_not_used():
    buffer_pool = BufferPool(np.uint8)
    buffer_pool.empty(1000)
    assert len(buffer_pool.empty(5000)) >= 5000
    assert len(buffer_pool.empty(100)) <= 300


def test_the_memory_of_a_very_long_queue_is_given_back():
    buffer_pool = BufferPool(np.uint8)
    tracemalloc.start()
    buffer_pool.empty(2**28)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2**20
