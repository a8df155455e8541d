"""Brings a caller's events into the shape and the form that the log had.

`shapes` puts a flat row or a bare item where it belongs, and `forms` undoes the JSON of Avro's and
Protobuf's libraries. An event stays in the shape that it was given if the model would read nothing
of it in the other.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Ints
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.serving.reading.forms import Forms
from stream_ftrl.serving.reading.scalar_forms import bytes_forms
from stream_ftrl.serving.reading.shapes import Shapes
from stream_ftrl.serving.reading.unknown_fields import UnknownFields
from stream_ftrl.snapshots.weights.file import Header
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.sources.objects import BytesForms

_EVENTS_AT_ONCE = 4096  # that are scanned together, since a tape is far larger than its events


class AsLogged:
    """Rewrites events for one version of the weights. Threads may share it."""

    def __init__(self, header: Header, weights: SortedWeights, unknown: UnknownFields) -> None:
        self.spec = header.spec
        self._has_schema = bool(header.schema)
        self._unknown = unknown
        self._weights = weights
        self._shapes = Shapes(header)
        self._forms = Forms(header)
        self.has_plain_items = self._shapes.has_plain_items
        self.bytes_forms: BytesForms = dict(bytes_forms(header.schema))

    def events(self, given: Blobs) -> Blobs:
        """Return whole events, or slates, as they would have been logged."""
        if not (given.size and (self._has_schema or self._shapes.may_be_flat(given))):
            return given
        parts = []
        for start in range(0, given.size, _EVENTS_AT_ONCE):
            part = Scanned.of(given.take(slice(start, start + _EVENTS_AT_ONCE)))
            depths = self._shapes.depths(part, has_candidates=False)
            parts.append(self._rewritten(part, depths, has_candidates=False).events)
        return parts[0] if len(parts) == 1 else Blobs.joined([part.compact() for part in parts])

    def request(self, given: Scanned, numbers: Sequence[str] = ()) -> Scanned:
        """Return contexts and their candidates so that merging them gives what the log had.

        `numbers` are the paths that a formula reads in them.
        """
        depths = self._shapes.depths(given, has_candidates=True)
        return self._rewritten(given, depths, has_candidates=True, numbers=numbers)

    def prepare(self) -> None:
        """Load the kernels that only flat rows and bare items need."""
        empty = Blobs.of([b"{}"])
        scanned = Scanned.of(self._shapes.wrapped(empty, np.zeros(1, np.int64)))
        self._unknown.without_unread(scanned, self._unknown.are_read(scanned))

    def _rewritten(
        self, given: Scanned, depths: Ints, has_candidates: bool, numbers: Sequence[str] = ()
    ) -> Scanned:
        """Put at their depths those events that the model then reads, and rewrite them all."""
        if not np.count_nonzero(depths):
            return self._forms.rewritten(given, has_candidates, numbers)
        wrapped = Scanned.of(self._shapes.wrapped(given.events, depths), given.is_context)
        logged = self._forms.rewritten(wrapped, has_candidates, numbers)
        is_read = self._are_read(logged)
        if has_candidates and self._has_schema and (unread := given.is_context & ~is_read).any():
            # All that the model reads of a context may be defaults, which its candidates get.
            alone = Scanned.of(wrapped.events.take(unread))
            is_read[unread] = self._are_read(self._forms.rewritten(alone, has_candidates=False))
        if depths[~is_read].any():
            return self._rewritten(given, depths * is_read, has_candidates, numbers)
        if self.spec.takes_others and not self._unknown.reads_all:
            # A bare event has no other place for a bid or an id, which `"*"` would take.
            return self._unknown.without_unread(logged, depths > 0)
        return logged

    def _are_read(self, request: Scanned) -> Bools:
        """Return which events have a field of the model or, if any name may be one, a value."""
        if not self._unknown.reads_all:
            return self._unknown.are_read(request)
        features, parse_errors = self._hasher.hash(request.events)
        features = features.with_blanks(parse_errors)
        known_before = np.append(0, np.cumsum(self._weights.knows(features.keys)))
        return np.diff(known_before[features.starts]) > 0

    @cached_property
    def _hasher(self) -> Hasher:
        """A hasher that fills in no position, which every event would then seem to have."""
        return Hasher(self.spec)
