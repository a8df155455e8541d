"""Large arrays whose memory is used again, since the system clears every new page first."""

import weakref
from collections import deque
from typing import Any

import numpy as np

from stream_ftrl.batches import Bytes

_MOST_BYTES = 2**27  # a queue is that long only for a while, as at the opening of a log


class Spares:
    def __init__(self, kind: Any) -> None:
        self._kind = np.dtype(kind)
        self._free: deque[Bytes] = deque(maxlen=1)

    def empty(self, least: int) -> Any:
        """At least this many items. The memory comes back once no view of it is left."""
        size = least * self._kind.itemsize
        memory = self._free.pop() if self._free else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty((least + least // 4) * self._kind.itemsize, np.uint8)
        # Behind a memoryview, it is `array` that views keep alive, and not only `memory`.
        array = np.frombuffer(memory.data, self._kind)
        if len(memory) <= _MOST_BYTES:
            weakref.finalize(array, self._free.append, memory)
        return array
