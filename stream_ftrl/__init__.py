"""An online click-model trainer for Kafka.

The public API is `Scorer` and `StreamFtrlError`. Every module is internal, and may change.
"""

from typing import TYPE_CHECKING, Any

from stream_ftrl.errors import StreamFtrlError

if TYPE_CHECKING:
    from stream_ftrl.serving.scorer import Scorer

__all__ = ["Scorer", "StreamFtrlError"]


def __getattr__(name: str) -> Any:
    """Numba takes a while to load, and `--help` should not wait for it."""
    if name == "Scorer":
        from stream_ftrl.serving.scorer import Scorer

        return Scorer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
