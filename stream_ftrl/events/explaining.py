"""Puts a parse error in words: which field is malformed, and what kind of value was found there.

Kernels report only a number, so the record is read again here, slowly. A message never quotes a
value, since messages go to logs.
"""

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import EventSettings, FeatureSettings, prefix_of
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.framing import foreign_framing
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import fields_at, value_at
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.events.scanner import ARRAY, NULL, STRING

_KINDS = ("null", "true or false", "a number", "text", "a list", "an object")
"""By the kind of a node."""
_FORMS = {
    b"[": "a JSON array",
    b"\xff\xfe": "UTF-16",
    b"\xfe\xff": "UTF-16",
    b"\0": "binary, with a Schema Registry prefix: set `format`",
}
"""By its first bytes: what a record is that is no JSON object."""
_MOST_TRIED = 300  # fields, each of which takes a hasher of its own


def explain_parse_error(
    parse_error: ParseError, record: bytes, spec: FeatureSpec, events: EventSettings | None = None
) -> str:
    """Return the cause of a record's parse error, with its details where they can be found."""
    detail = None
    if parse_error is ParseError.NOT_JSON:
        if cause := foreign_framing(record):
            return cause
        forms = (form for head, form in _FORMS.items() if record.startswith(head))
        detail = next((f"it is {form}" for form in forms), None)
    elif parse_error is ParseError.MISSING_FEATURES:
        detail = _found(record, spec.path)
    elif parse_error in (ParseError.BAD_FEATURE, ParseError.BAD_NUMBER, ParseError.UNEQUAL_ARRAYS):
        detail = _bad_feature(parse_error, record, spec)
    elif events and parse_error in (ParseError.MISSING_TIME, ParseError.BAD_TIME):
        detail = _found(record, events.time)
    elif events and parse_error is ParseError.BAD_ID:
        paths = *events.id_parts, *getattr(events, "label_parts", ())
        detail = "; ".join(_found(record, path) for path in paths)
    return f"{parse_error.cause} ({detail})" if detail else parse_error.cause


def _found(record: bytes, path: str, counted: bool = False) -> str:
    """Describe the value at a path. With `counted`, a list is described with its length."""
    value = value_at(record, path)
    if not value:
        return f"{path!r} is absent"
    found = _KINDS[value.kind]
    if value.kind == ARRAY and any(element.kind >= ARRAY for element in value.inner()):
        found = "a list of objects or lists: name a path into it, or set `each`"
    elif value.kind == ARRAY and counted:
        found += f" of {len(list(value.inner()))}"
    elif NULL < value.kind <= STRING:
        found += f" of {value.size} character{'s' * (value.size != 1)}"
    return f"{path!r} is {found}"


def _bad_feature(parse_error: ParseError, record: bytes, spec: FeatureSpec) -> str | None:
    """Describe the first field that gives the parse error when it is hashed alone."""
    prefix = prefix_of(spec.path)
    present = dict(fields_at(record, prefix[:-1]))
    others = spec.fields.get(ALL_OTHERS, FeatureSettings(kind="ignore"))
    for name in list(dict.fromkeys([*spec.listed, *present]))[:_MOST_TRIED]:
        is_within_listed = any(name.startswith(f"{listed}.") for listed in spec.fields)
        if name in spec.vectors or (is_within_listed and name not in spec.fields):
            continue  # it is read only as a part of another field
        field = spec.fields.get(name) or others
        alone = spec.model_copy(update={"fields": {name: field}})
        _, parse_errors = Hasher(alone).hash(Blobs.of([record]))
        if parse_errors[0] != parse_error:
            continue
        if field.kind == "dot":
            parts = (_found(record, prefix + part, counted=True) for part in field.of)
            return f"{name!r}: {', and '.join(parts)}"
        return f"{_found(record, prefix + name)}, and its kind is {field.kind}"
    return None
