"""An online click-model trainer for Kafka.

The public API is `fit`, `replay`, `compare`, `draft`, `Scorer`, `Chooser` and `StreamFtrlError`.
`FTRLClassifier` is public too, but needs scikit-learn, so `import *` leaves it out.
Every module is internal, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stream_ftrl.errors import StreamFtrlError

if TYPE_CHECKING:
    from stream_ftrl.serving.chooser import Chooser
    from stream_ftrl.serving.scorer import Scorer
    from stream_ftrl.tools.api import compare, draft, fit, replay
    from stream_ftrl.tools.estimator import FTRLClassifier as FTRLClassifier

__version__ = "0.3.0"
__all__ = ["Chooser", "Scorer", "StreamFtrlError", "compare", "draft", "fit", "replay"]
_MODULES = {
    "Chooser": "serving.chooser",
    "Scorer": "serving.scorer",
    "FTRLClassifier": "tools.estimator",
    **dict.fromkeys(["compare", "draft", "fit", "replay"], "tools.api"),
}


def __getattr__(name: str) -> Any:
    """Numba takes a while to load, and `--help` should not wait for it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
