"""The feature spec, which travels with the weights, and the table that the hasher reads it from."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import RESOLUTIONS, Bools, Bytes, Features, Floats, Ints
from stream_ftrl.config.base import Section
from stream_ftrl.config.events import NUMERIC, POSITION, WHOLE_EVENT, FeatureSettings, prefix_of
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.paths import array_in, split_at_all
from stream_ftrl.events.xxh64 import hash_text, xxh64
from stream_ftrl.kernels import inline, kernel

ALL_OTHERS = "*"
IGNORE, CATEGORY, NUMBER, LOG, BUCKETS, CROSS, AUTO, VECTOR = range(8)
RULE = np.dtype(
    [
        ("name", "u8"),
        ("first_place", "u8"),
        ("kind", "i4"),
        ("max_items", "i4"),
        ("first", "i4"),
        ("stop", "i4"),
    ]
    + [("separator", "u1")]
    + [(flag, "?") for flag in ("emits", "interacts", "crossed", "listed", "entered", "is_dot")],
    align=True,
)
"""`first` and `stop` mark a rule's share of the bounds, or of the parts if it is a cross. An array
is `entered` if paths go into it, and is then no feature itself unless it is listed. A vector's
`first` is its slot. A dot has the kind of the number that it is read as."""
DOT = np.dtype([(name, "i8") for name in ("rule", "left", "right")])
REACH = np.dtype([(name, "i8") for name in ("rule", "start", "split", "end")])
"""A rule whose name goes into an array. Its path is `split` where it takes all the elements."""


def field_id(name: str) -> int:
    """What `Features.fields` holds for a field."""
    return hash_text(name) & 0xFFFFFFFF


def numeric_keys(name: str, buckets: int) -> list[int]:
    """The keys that a field can have as a number, or with so many bounds."""
    return [hash_text(str(text), hash_text(name)) for text in ("", *range(buckets + 1))]


class FeatureSpec(Section):
    id: tuple[str, ...] = ()
    """The paths of the id's parts."""
    each: str | None = None
    """The path of a slate's array."""
    path: str
    """Dotted path of the object that holds the features."""
    fields: dict[str, FeatureSettings]

    @classmethod
    def of(cls, settings: Settings) -> Self:
        events, fields = settings.impressions, dict(settings.features)
        for name, field in fields.items():
            if field.kind == "position":  # it is hashed and learnt as any category
                fields[name] = field.model_copy(update={"kind": "category"})
        # Vouching for a field changes no feature, and is nothing that a scorer needs.
        fields = {n: f.model_copy(update={"known_when_scoring": False}) for n, f in fields.items()}
        if events.features == WHOLE_EVENT:
            constant = [path for path, test in events.where.items() if isinstance(test, str)]
            own = (*events.id_parts, events.time, events.request_id, *constant)
            ignored = [path for path in own if path and not path.startswith("$")]
            fields = dict.fromkeys(ignored, FeatureSettings(kind="ignore")) | fields
        prefix = prefix_of(events.features)
        if (logged := events.logged_prediction) and logged.startswith(prefix):
            fields = {logged.removeprefix(prefix): FeatureSettings(kind="ignore")} | fields
        return cls(id=events.id_parts, each=events.each, path=events.features, fields=fields)

    @property
    def needs_positions(self) -> bool:
        return any(name.endswith(POSITION) for name in self.inputs)

    @property
    def inputs(self) -> list[str]:
        """The fields of an event that are read by name, as features or as parts of one."""
        names = (part for name in self.listed for part in self.fields[name].of or [name])
        return list(dict.fromkeys(names))

    @property
    def explored(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.explore]

    @property
    def vectors(self) -> list[str]:
        """The arrays that are read for a dot product, and for nothing else."""
        return sorted({part for f in self.fields.values() if f.kind == "dot" for part in f.of})

    @property
    def takes_others(self) -> bool:
        return ALL_OTHERS in self.fields and self.fields[ALL_OTHERS].kind != "ignore"

    def hashes_as(self, other: Self) -> bool:
        """Whether they differ at most in what is explored, which changes no feature."""
        unexplored: Any = {"fields": {"__all__": {"explore"}}}
        return self.model_dump(exclude=unexplored) == other.model_dump(exclude=unexplored)

    def has_resolutions(self, name: str) -> bool:
        field = self.fields.get(name) or self.fields.get(ALL_OTHERS)
        return field is not None and field.has_resolutions

    def reading(self, name: str) -> str:
        """What gives a field's keys and values their meaning. Empty if it is no feature."""
        field = self.fields.get(name) or self.fields.get(ALL_OTHERS)
        if field is None or field.kind == "ignore" or name in self.vectors:
            return ""
        if field.kind == "cross":
            parts = (f"{part}: {self.reading(part) or 'category'}" for part in field.of)
            return f"cross of {', '.join(parts)}"
        source = f"dot of {' and '.join(sorted(field.of))}, " if field.of else ""
        if field.buckets:
            return f"{source}buckets {list(field.buckets)}"
        is_number = field.kind in NUMERIC
        return f"{source}number, transform {field.transform}" if is_number else "category"

    @property
    def listed(self) -> list[str]:
        """The fields that are features by their own name."""
        return [n for n, f in self.fields.items() if n != ALL_OTHERS and f.kind != "ignore"]


class FieldRules(NamedTuple):
    rules: Any
    """Rule 0 is for all other fields. Crosses come last."""
    slots: Ints
    """Finds a rule by its name's hash, with linear probing. 0 is an empty slot."""
    bounds: Floats
    parts: Ints
    """The rules whose keys a row remembers: the crosses' parts, the vectors and the `places`."""
    places: Ints
    """The rules of the positions that are filled in."""
    dots: Any
    path: Bytes
    reaches: Any
    reach_paths: Bytes

    @classmethod
    def of(cls, spec: FeatureSpec, first_places: Mapping[str, int]) -> Self:
        others = spec.fields.get(ALL_OTHERS, FeatureSettings(kind="ignore"))
        crosses = {name: f for name, f in spec.fields.items() if f.kind == "cross"}
        crossed = {part for cross in crosses.values() for part in cross.of}
        plain = {name: field for name, field in spec.fields.items() if name not in crosses}
        vectors = spec.vectors
        fields = dict.fromkeys(sorted({*crossed, *first_places, *vectors}), others) | plain
        entered = {array for name in fields if (array := array_in(name))} - fields.keys()
        fields = {ALL_OTHERS: others} | dict.fromkeys(sorted(entered), others) | fields | crosses

        names, rules = list(fields), np.zeros(len(fields), RULE)
        slots = np.zeros(4 << len(fields).bit_length(), np.int64)
        bounds: list[float] = []
        parts: list[int] = []
        for number, (name, field) in enumerate(fields.items()):
            shared, is_dot = parts if name in crosses else bounds, field.kind == "dot"
            first = len(shared)
            bounds += field.buckets
            parts += map(names.index, field.of if name in crosses else ())
            has_ranges = field.buckets or (field.has_resolutions and name in plain)
            kind = CATEGORY if name in crossed and not has_ranges else _kind(field)
            if name in vectors:
                kind, first = VECTOR, 2 * vectors.index(name)
            emits = _kind(field) == kind != IGNORE
            listed, separator = number > 0 and name not in entered, ord(field.separator or "\0")
            flags = (
                separator,
                emits,
                not field.linear_only,
                name in crossed,
                listed and not is_dot,
                name in entered,
                is_dot,
            )
            keys = hash_text(name), first_places.get(name, 0)
            rules[number] = (*keys, kind, field.max_items, first, len(shared), *flags)
            if number and kind != CROSS:
                slot = hash_text(name) % len(slots)
                while slots[slot]:
                    slot = (slot + 1) % len(slots)
                slots[slot] = number
        path = np.frombuffer(b"" if spec.path == WHOLE_EVENT else spec.path.encode(), np.uint8)
        places = list(map(names.index, first_places))
        parts += map(names.index, vectors)
        dots = [tuple(map(names.index, (n, *f.of))) for n, f in plain.items() if f.kind == "dot"]
        numbers = np.array(parts + places, np.int64), np.array(places, np.int64)
        return cls(
            rules,
            slots,
            np.array(bounds, np.float32),
            *numbers,
            np.array(dots, DOT),
            path,
            *_reaches(names, rules),
        )


def _reaches(names: list[str], rules: Any) -> tuple[Any, Bytes]:
    reaches, paths = [], b""
    for number, name in enumerate(names):
        if array_in(name) and rules[number]["kind"] not in (IGNORE, CROSS):
            first, *rest = (part.encode() for part in split_at_all(name))
            start, paths = len(paths), b"".join([paths, first, *rest])
            reaches.append((number, start, start + len(first) if rest else -1, len(paths)))
    return np.array(reaches, REACH), np.frombuffer(paths, np.uint8)


def _kind(field: FeatureSettings) -> int:
    if field.kind in NUMERIC:
        transforms = {"auto": AUTO, "log": LOG, "none": NUMBER}
        return BUCKETS if field.buckets else transforms[field.transform]
    return {"ignore": IGNORE, "cross": CROSS}.get(field.kind, CATEGORY)


# MERGED: A number at any scale: five categories, which are its float32's bits cut off at five places.
#
# The steps run from a factor of 4 down to 0.2%. That takes no state, sample or logarithm, so every
# scorer gets the same keys. The five entries are of one field, and stand from coarse to fine.

SHIFTS = (24, 22, 20, 17, 14)
GROUPING = 1
"""The resolution of crosses and slices: 16, 24, 32, 48, 64 and so on."""


@inline
def cell_of(value: float, shift: int) -> int:
    bits = int(np.int64(np.float32(value).view(np.uint32)))
    return bits >> shift if bits & 0x7FFFFFFF else 0


@inline
def key_of(cell: int, shift: int, name: np.uint64, text: Bytes) -> np.uint64:
    text[0], text[1], text[2], text[3] = cell & 0xFF, cell >> 8 & 0xFF, cell >> 16, shift
    return xxh64(text, 0, 4, name)


def at_resolution(features: Features, resolution: int) -> Bools:
    """Marks all entries but those of a number's other resolutions."""
    follows = np.zeros(len(features.keys) + RESOLUTIONS, np.bool_)
    fields, size = features.fields, len(features.keys)
    follows[1:size] = (fields[1:] == fields[:-1]) & (features.values[1:] == 1)
    follows[features.starts] = False
    firsts = ~follows[:size]
    for later in range(1, RESOLUTIONS):
        firsts &= follows[later : size + later]
    kept, others = np.ones(size, np.bool_), np.delete(np.arange(RESOLUTIONS), resolution)
    kept[np.flatnonzero(firsts)[:, None] + others] = False
    return kept


def range_of(name: str, key: int) -> str | None:
    """Such as `16..24`. There are few enough categories to try them all."""
    seed, text = np.uint64(hash_text(name)), np.empty(4, np.uint8)
    for shift in SHIFTS:
        if (cell := _cell_with(np.uint64(key), shift, seed, text)) >= 0:
            ends = (np.array([cell, cell + 1], np.uint32) << shift).view(np.float32).tolist()
            return "..".join(f"{end:g}" for end in sorted(ends)) if cell else "0"
    return None


@kernel
def _cell_with(key: np.uint64, shift: int, name: np.uint64, text: Bytes) -> int:
    for cell in range(1 << 32 - shift):
        if key_of(cell, shift, name, text) == key:
            return cell
    return -1
