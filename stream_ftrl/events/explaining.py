"""Says which field makes a record malformed, and what was found there. Never the content itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT, EventSettings, FeatureSettings
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher, parse_event
from stream_ftrl.events.paths import find
from stream_ftrl.events.scanner import ARRAY, NULL, STRING, new_tape, scan
from stream_ftrl.events.spelling import NOWHERE, new_text
from stream_ftrl.kernels import kernel

_KINDS = ("null", "true or false", "a number", "text", "a list", "an object")
_FORMS = {
    b"[": "a JSON array",
    b"\xff\xfe": "UTF-16",
    b"\xfe\xff": "UTF-16",
    b"\0": "binary, with a Schema Registry prefix: set `format`",
}
_MOST_TRIED = 300


def explain_fault(
    fault: Fault, record: bytes, spec: FeatureSpec, events: EventSettings | None = None
) -> str:
    """The fault's cause, with its details where they can be found."""
    detail = None
    if fault is Fault.NOT_JSON:
        detail = next(
            (f"it is {form}" for head, form in _FORMS.items() if record.startswith(head)), None
        )
    elif fault is Fault.MISSING_FEATURES:
        detail = _found(record, spec.path)
    elif fault in (Fault.BAD_FEATURE, Fault.BAD_NUMBER):
        detail = _bad_feature(record, spec)
    elif events and fault in (Fault.MISSING_TIME, Fault.BAD_TIME):
        detail = _found(record, events.time)
    elif events and fault is Fault.BAD_ID:
        detail = "; ".join(_found(record, path) for path in events.id_parts)
    return f"{fault.cause} ({detail})" if detail else fault.cause


def _found(record: bytes, path: str) -> str:
    data, steps = np.frombuffer(record, np.uint8), np.frombuffer(path.encode(), np.uint8)
    kind, inner, size = _kind_at(data, steps, new_tape(len(data)), new_text(len(data)))
    found = "absent" if kind == NOWHERE else _KINDS[kind]
    if kind == ARRAY and inner >= ARRAY:
        found = "a list of objects or lists: name a path into it, or set `each`"
    elif NULL < kind <= STRING:
        found += f" of {size} character{'s' * (size != 1)}"
    return f"{path!r} is {found}"


def _bad_feature(record: bytes, spec: FeatureSpec) -> str | None:
    """Tries the fields one at a time."""
    prefix, ignored = (
        "" if spec.path == WHOLE_EVENT else f"{spec.path}.",
        FeatureSettings(kind="ignore"),
    )
    present = [
        name.removeprefix(prefix)
        for name in _leaves(parse_event(record))
        if name.startswith(prefix)
    ]
    for name in list(dict.fromkeys([*spec.listed, *present]))[:_MOST_TRIED]:
        covered = (
            any(name.startswith(f"{listed}.") for listed in spec.fields) and name not in spec.fields
        )
        field = spec.fields.get(name) or spec.fields.get("*", ignored)
        alone = spec.model_copy(update={"fields": {name: field}})
        if not covered and Hasher(alone).hash(Blobs.of([record]))[1][0]:
            return f"{_found(record, prefix + name)}, and its kind is {field.kind}"
    return None


def _leaves(members: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in members.items():
        yield from (
            _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]
        )


@kernel
def _kind_at(data: Any, path: Any, tape: Any, text: Any) -> tuple[int, int, int]:
    """The kind of the value, the widest kind within it, and its length."""
    at = NOWHERE if scan(data, 0, len(data), tape) else find(data, tape, 0, path, text)
    if at == NOWHERE:
        return NOWHERE, NULL, 0
    inner = NULL
    for node in range(at + 1, tape[at].after):
        inner = max(inner, tape[node].kind)
    return tape[at].kind, inner, tape[at].end - tape[at].start
