"""The checks on spans that an operator wants left out."""

from collections.abc import Sequence

from stream_ftrl.batches import Span
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.store.manifests import CheckpointManifest


def format_span(span: Span) -> str:
    return "..".join(map(format_time, span))


def check_over(skips: Sequence[Span], now: int) -> None:
    for span in skips:
        if span.stop > now:
            raise SettingsError(
                f"the skip {format_span(span)} ends in the future, and nothing would be learnt "
                "until then. Pass --force if that is what you want."
            )


def check_unlearnt(skips: Sequence[Span], manifest: CheckpointManifest) -> None:
    """Going back to a checkpoint cannot take out what it holds."""
    clock, left_out = manifest.info.learnt_until, manifest.info.skips
    if clock is None or not manifest.info.examples:
        return
    for span in skips:
        learnt = Span(span.start, min(span.stop, clock + 1))
        covered = any(old.start <= learnt.start and learnt.stop <= old.stop for old in left_out)
        if span.start <= clock and not covered:
            raise StreamFtrlError(
                f"checkpoint {manifest.generation} has learnt up to {format_time(clock)}, which is "
                f"past the start of {format_span(span)}. Choose one with an earlier clock."
            )


def without(skips: Sequence[Span], unwanted: Sequence[Span]) -> list[Span]:
    """The skips that none of these spans overlaps."""
    left = [s for s in skips if not any(s.start < u.stop and u.start < s.stop for u in unwanted)]
    if len(left) == len(skips):
        raise StreamFtrlError("no skip overlaps that span. `snapshots show` lists them.")
    return left
