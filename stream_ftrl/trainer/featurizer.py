"""Turns examples into rows of hashed features, and accounts for those that it leaves out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Bytes, Examples, Features, Ints, LabelledRows, Side, Span
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.names import Names
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.snapshots.manifests import Forgotten
from stream_ftrl.trainer.forgetting import Blocklist
from stream_ftrl.trainer.positions import absence_keys
from stream_ftrl.trainer.presence import Presence

_SKIPPED = 255  # the column of `dropped` that is no parse error


class HashedBatch(NamedTuple):
    """A batch of examples, sorted into those to learn and those to leave out."""

    examples: Examples
    features: Features
    rejected: Examples
    """Those whose features could not be read."""
    parse_errors: Bytes
    """One for each rejected example."""
    skipped_labels: Bools
    """Of the examples that lie in a skip."""

    @property
    def rows(self) -> LabelledRows:
        return LabelledRows.of(self.examples, self.features)


class Featurizer:
    """Hashes examples, except for skipped spans and forgotten values."""

    def __init__(
        self, settings: Settings, skips: Sequence[Span] = (), known_fields: Iterable[str] = ()
    ) -> None:
        self.spec = FeatureSpec.of(settings)
        self.skips = sorted(set(skips))
        self.names = Names(self.spec, known_fields)
        self.absences = absence_keys(settings)
        watched = list(dict.fromkeys([*self.spec.listed, *settings.metrics.slices]))
        self.presence = Presence(watched, self.absences)
        self.dropped: Ints = np.zeros((2, _SKIPPED + 1), np.int64)
        """How many examples were left out, by label and parse error."""
        self._hasher = StreamHasher(self.spec, self.absences)
        self._blocklist = Blocklist(self.spec, {})

    def block(self, forgotten: Forgotten) -> None:
        """Leave these features out of every row from now on."""
        self._blocklist = Blocklist(self.spec, forgotten)

    def hash(self, examples: Examples) -> HashedBatch:
        """Hash a batch. This counts nothing, so it may run ahead of `count`, on another thread."""
        skipped = np.zeros(examples.size, np.bool_)
        for span in self.skips:
            skipped |= span.holds(examples.watermarks)
        skipped_labels = examples.labels[skipped]
        if len(skipped_labels):
            examples = examples.take(~skipped)
        features, parse_errors = self._hasher.hash_batch(examples.values)
        features = self._blocklist.strip(examples.values, features, parse_errors)
        bad = np.flatnonzero(parse_errors)
        valid = examples.take(parse_errors == 0) if len(bad) else examples
        return HashedBatch(valid, features, examples.take(bad), parse_errors[bad], skipped_labels)

    def count(self, batch: HashedBatch) -> None:
        """Count what a batch left out, and note which fields it has."""
        self.dropped[:, _SKIPPED] += np.bincount(batch.skipped_labels, minlength=2)
        np.add.at(self.dropped, (batch.rejected.labels.astype(int), batch.parse_errors), 1)
        self.names.learn_fields(batch.examples.values, batch.features)
        self.presence.observe(batch.features)

    def with_dropped(self, join: JoinStats) -> JoinStats:
        """Return the join's counts, with what was left out here as `skipped` or `malformed`."""
        negative, positive = self.dropped.sum(axis=1).tolist()
        *by_parse_error, skipped = self.dropped.sum(axis=0).tolist()
        moved = {
            "positive": -positive,
            "negative": -negative,
            "skipped": skipped,
            "malformed": sum(by_parse_error),
        }
        malformed = dict(join.malformed)
        for parse_error in np.flatnonzero(by_parse_error).tolist():
            reason = Side.IMPRESSIONS, parse_error
            malformed[reason] = malformed.get(reason, 0) + by_parse_error[parse_error]
        return replace(join.plus(moved), malformed=malformed)
