import tracemalloc

import numpy as np

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.join.held import HeldBatches
from stream_ftrl.join.watermarks import NODE

SIZE = 2**16


def test_compacting_keeps_the_queued_records_and_never_holds_them_twice():
    """Of batch n, n % 5 of the four records are still queued."""
    warming = HeldBatches()
    warming.add(Records.of(Blobs.of([b""])))
    warming.compact(np.zeros(1, NODE))  # loads the kernel
    warming.compact(np.zeros(0, NODE))
    assert warming.bytes == 0
    held = HeldBatches()
    queued = [(batch, row) for row in range(4) for batch in range(50) if row < batch % 5]
    nodes = np.zeros(len(queued), NODE)
    nodes["batch"], nodes["row"] = zip(*queued, strict=True)
    nodes["size"] = SIZE
    tracemalloc.start()
    for batch in range(50):
        held.add(Records.of(Blobs.of([bytes([4 * batch + row]) * SIZE for row in range(4)])))
    before, _ = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    held.compact(nodes)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < before + 8 * SIZE
    assert held.bytes < 1.01 * SIZE * len(queued)
    _, values = held.gather(nodes)
    expected = [bytes([4 * batch + row]) * SIZE for batch, row in queued]
    assert [values.item(row) for row in range(values.size)] == expected
