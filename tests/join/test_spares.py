import tracemalloc

import numpy as np

from stream_ftrl.join.spares import Spares


def test_memory_is_used_again_only_once_its_last_view_is_gone():
    spares = Spares(np.int64)
    view = spares.empty(1000).view()[:10]
    view[:] = 7
    other = spares.empty(1000)
    other[:] = 8
    assert (view == 7).all()
    del view
    decoy = np.zeros(1250, np.int64)  # would take the memory, had it been freed
    assert (spares.empty(1100)[:10] == 7).all()
    assert not decoy.any()


def test_a_spare_of_a_very_different_size_is_not_used():
    spares = Spares(np.uint8)
    spares.empty(1000)
    assert len(spares.empty(5000)) >= 5000
    assert len(spares.empty(100)) <= 300


def test_the_memory_of_a_very_long_queue_is_given_back():
    spares = Spares(np.uint8)
    tracemalloc.start()
    spares.empty(2**28)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2**20
