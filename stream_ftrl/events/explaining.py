"""Says which field makes a record malformed, and what was found there. Never the content itself."""

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import EventSettings, FeatureSettings, prefix_of
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import fields_at, value_at
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.events.scanner import ARRAY, NULL, STRING

_KINDS = ("null", "true or false", "a number", "text", "a list", "an object")
_FORMS = {
    b"[": "a JSON array",
    b"\xff\xfe": "UTF-16",
    b"\xfe\xff": "UTF-16",
    b"\0": "binary, with a Schema Registry prefix: set `format`",
}
_MOST_TRIED = 300


def explain_parse_error(
    parse_error: ParseError, record: bytes, spec: FeatureSpec, events: EventSettings | None = None
) -> str:
    """The fault's cause, with its details where they can be found."""
    detail = None
    if parse_error is ParseError.NOT_JSON:
        detail = next(
            (f"it is {form}" for head, form in _FORMS.items() if record.startswith(head)), None
        )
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
    if not (value := value_at(record, path)):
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
    """Tries the fields one at a time."""
    prefix = prefix_of(spec.path)
    present, ignored = dict(fields_at(record, prefix[:-1])), FeatureSettings(kind="ignore")
    for name in list(dict.fromkeys([*spec.listed, *present]))[:_MOST_TRIED]:
        covered = name in spec.vectors or (
            any(name.startswith(f"{listed}.") for listed in spec.fields) and name not in spec.fields
        )
        field = spec.fields.get(name) or spec.fields.get(ALL_OTHERS, ignored)
        alone = spec.model_copy(update={"fields": {name: field}})
        if not covered and Hasher(alone).hash(Blobs.of([record]))[1][0] == parse_error:
            if field.kind == "dot":
                parts = (_found(record, prefix + part, counted=True) for part in field.of)
                return f"{name!r}: {', and '.join(parts)}"
            return f"{_found(record, prefix + name)}, and its kind is {field.kind}"
    return None
