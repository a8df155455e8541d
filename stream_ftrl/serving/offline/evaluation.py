"""Takes logged decisions one by one, and accounts for those that an estimate must leave out."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Hashes, Ints
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.serving.columns import read_columns, read_plain_columns
from stream_ftrl.serving.formula import Formula
from stream_ftrl.serving.offline.decisions import NO_TIME, Decision, DecisionReader
from stream_ftrl.serving.offline.estimators import Estimate, Log, estimate
from stream_ftrl.serving.offline.weighing import Scored, weighed
from stream_ftrl.serving.reading.requests import Reader
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.sources.objects import is_frame

log = logging.getLogger(__name__)

_BATCH_BYTES = 2**19
_MOST_ERRORS = 20


class Labels(NamedTuple):
    """What the join says of each chosen item."""

    was_shown: Bools
    was_clicked: Bools
    is_known: Bools
    """False where the join can tell neither."""


Labeller: TypeAlias = Callable[[Hashes, Ints], Labels]
"""Takes the ids and the times of chosen items."""


class _Waiting(NamedTuple):
    name: str
    decision: Decision
    request: Blobs | bytes


class Evaluation:
    """Judges one version of each model on logged decisions."""

    def __init__(
        self,
        formula: Formula,
        models: Mapping[str, ServedModel],
        explore: bool,
        uniform: float,
        id_parts: int = 0,
    ) -> None:
        """With `id_parts`, decisions name their impressions by ids of so many parts."""
        self._formula = formula
        self._models = models
        self._explore = explore
        self._uniform = uniform if explore else 0.0
        requests = Reader([model.as_logged for model in models.values()], formula.numbers)
        self._reader = DecisionReader(requests, id_parts)
        self._rng = np.random.default_rng(0)  # so that a log has one estimate

        self._batch: list[_Waiting] = []
        self._batch_bytes = 0
        self._parts: list[Log] = []
        self._causes = Counter[str]()
        self._first_with_cause: dict[str, str] = {}

    def add_all(self, decisions: Iterable[Any]) -> None:
        """Add decisions that have no name but their index. Blank lines are none."""
        is_one = isinstance(decisions, str | bytes | Mapping) or is_frame(decisions)
        if is_one or not isinstance(decisions, Iterable):
            kind = type(decisions).__name__
            raise StreamFtrlError(f"give a list of decisions or an open file, not one {kind}.")
        for index, record in enumerate(decisions):
            if not (isinstance(record, str | bytes) and record.isspace()):
                self.add(record, f"decision {index}")

    def add(self, record: Any, name: str) -> None:
        """Add a decision, or count it under its `name` if it is malformed."""
        try:
            decision, request = self._reader.read(record)
        except StreamFtrlError as error:
            self._count_malformed(str(error), name)
            return
        self._batch.append(_Waiting(name, decision, request))
        self._batch_bytes += len(request.data if isinstance(request, Blobs) else request)
        if self._batch_bytes >= _BATCH_BYTES:
            self._weigh_batch()

    def estimate(self, labeller: Labeller | None = None) -> Estimate:
        """Return the estimate. The `labeller` finds the clicks of decisions that have ids."""
        self._weigh_batch()
        errors = tuple(
            f"{cause} ({count:,} like this, first {self._first_with_cause[cause]})"
            for cause, count in self._causes.most_common(_MOST_ERRORS)
        )
        for error in errors:
            log.warning("malformed: %s", error)
        result = self._estimate_valid(labeller)
        malformed = self._causes.total()
        if malformed > result.decisions + result.already_learnt + result.unlabelled:
            reason = f"most decisions are malformed: {errors[0]}"
            result = replace(result, verdict="cannot tell", reason=reason)
        return replace(result, malformed=malformed, errors=errors)

    def _estimate_valid(self, labeller: Labeller | None) -> Estimate:
        """Return the estimate of the decisions that no model has learnt, and that have rewards."""
        if not any(part.size for part in self._parts):
            return Estimate(verdict="cannot tell", reason="there is no decision")
        whole = Log.joined(self._parts)
        # A model that has seen a decision's click would seem to have foreseen it.
        learnt_until = max(model.header.clock or NO_TIME for model in self._models.values())
        times = whole.requests.times
        new = whole.take((times == NO_TIME) | (times > learnt_until))
        labelled, not_shown = _with_labels(new, labeller) if labeller and new.size else (new, 0)
        if labelled.requests.filled.any():
            result = estimate(labelled)
        elif not new.size:
            reason = (
                f"a model has learnt up to {format_time(learnt_until)}, so it knows the clicks of "
                "all these decisions. Give later decisions, or earlier weights"
            )
            result = Estimate(verdict="cannot tell", reason=reason)
        else:
            result = Estimate(verdict="cannot tell", reason="no decision has a choice to judge")
        return replace(
            result,
            already_learnt=whole.size - new.size,
            unlabelled=new.size - labelled.size,
            not_shown=not_shown,
        )

    def _weigh_batch(self) -> None:
        batch = dict(self._scored_batch())
        if batch:
            keys = self._reader.keys([each.decision for each in batch.values()])
            part = weighed(list(batch.values()), keys, self._formula, self._uniform, self._rng)
            rows = list(batch)
            for at, cause in keys.errors.items():
                self._count_malformed(cause, self._batch[rows[at]].name)
            self._parts.append(part.take(~np.isin(np.arange(part.size), list(keys.errors))))
        self._batch = []
        self._batch_bytes = 0

    def _scored_batch(self) -> Iterator[tuple[int, Scored]]:
        """Yield each waiting decision that can be scored, with its row in the batch."""
        score_by = self._formula, self._models
        ranked = [each.request for each in self._batch if isinstance(each.request, Blobs)]
        plain = iter(read_plain_columns(*score_by, ranked, self._explore) if ranked else ())
        for row, (name, decision, request) in enumerate(self._batch):
            read = next(plain) if isinstance(request, Blobs) else None
            try:
                read = read or read_columns(*score_by, request, self._explore)
                scored = Scored(decision, read, size=len(read.columns[self._formula.models[0]]))
                _check_candidates(scored)
            except StreamFtrlError as error:
                self._count_malformed(str(error), name)
            else:
                yield row, scored

    def _count_malformed(self, error: str, name: str) -> None:
        cause = error.removesuffix(".")
        self._causes[cause] += 1
        self._first_with_cause.setdefault(cause, name)


def _check_candidates(scored: Scored) -> None:
    """Refuse a choice that is no candidate, and a request in which nothing can be scored."""
    for index in scored.decision.chosen:
        if not 0 <= index < scored.size:
            raise StreamFtrlError("`chosen` has an index that no candidate has")
    errors = scored.read.errors
    if errors and len(errors) == scored.size:
        raise StreamFtrlError(f"no candidate can be scored. As for the first, {errors[0]}")


def _with_labels(decisions: Log, labeller: Labeller) -> tuple[Log, int]:
    """Return the decisions that have labels, and how many of their items were not shown.

    Only a clicked item keeps its reward.
    """
    requests, items = decisions
    labels = labeller(items.ids, requests.times.repeat(requests.counts))
    rewarded = Log(requests, items._replace(rewards=items.rewards * labels.was_clicked))
    has_labels = decisions.sums(~labels.is_known) == 0
    labelled = rewarded.take(has_labels)
    not_shown = int(decisions.sums(~labels.was_shown)[has_labels].sum())
    if 2 * not_shown > len(labelled.items.ids):
        log.warning(
            "most chosen items have no impression, and earn nothing. Unless they lost their "
            "auctions or were not seen, check their `impression_ids`."
        )
    return labelled, not_shown
