"""Decides how much a consumer asks the brokers for at a time.

librdkafka stops fetching once its queue is full, but it decompresses a whole response at once. A
fetch is limited only in compressed bytes, and a megabyte of those may be a gigabyte of records. It
does not tell how its records were compressed. So a sample of them is compressed here, and fetches
are sized as if the producers did as well.
"""

import sys

from stream_ftrl.batches import Records

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FIRST_FETCH_BYTES = 1024  # a broker gives one batch, however large that is
FETCH_MEMORY = 64 * 2**20  # that a response from each broker may take together, decompressed
_LARGEST_FETCH_BYTES = 8 * 2**20
_MESSAGE_MEMORY = 400  # bytes that librdkafka takes for a message, beside its key and value
_MESSAGE_FRAMING = 2  # bytes that a message takes in any compressed batch
_SAMPLE_BYTES = 2**20  # as much as a producer compresses at once
_SAMPLED_ONE_IN = 512  # of the bytes that are read, and more at first


class FetchSizer:
    """Sizes one consumer's fetches by the records that it has read."""

    def __init__(self, brokers: int) -> None:
        self._brokers = brokers
        self._read_bytes = 0
        self._next_sample_at = 0
        self._expansion = 1.0
        """The bytes of memory that a fetched byte may become."""

    def size_after(self, records: Records) -> int:
        """Take note of a read that was not empty, and return the size of the next fetches."""
        data = records.values.data
        self._read_bytes += len(data) + _MESSAGE_MEMORY * records.size
        if self._read_bytes >= self._next_sample_at:
            sample = data[:_SAMPLE_BYTES]
            count = max(int(records.values.ends.searchsorted(len(sample), "right")), 1)
            memory = len(sample) + _MESSAGE_MEMORY * count
            self._expansion = memory / (len(zstd.compress(sample.data)) + _MESSAGE_FRAMING * count)
            later = self._read_bytes + _SAMPLED_ONE_IN * len(sample)
            self._next_sample_at = min(later, 4 * self._read_bytes)
        # The first few records say little of the rest, so fetches grow with what has been read.
        size = min(self._read_bytes, FETCH_MEMORY) / self._brokers / self._expansion
        return int(min(max(size, FIRST_FETCH_BYTES), _LARGEST_FETCH_BYTES))
