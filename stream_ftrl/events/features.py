"""Says which fields of an event are features, and how each is read.

`FeatureSpec` is the part of the settings that gives keys their meaning. It travels with the
weights, so that a scorer hashes as its trainer did. `FieldRules` is the same as arrays, for the
kernels of `row`: one *rule* for each field that has a name in the spec, and one for all others.

By default, a number is read at any scale: as five categories, or *cells*, which are its float32's
bits cut off at five *resolutions*. The steps run from a factor of 4 down to 0.2%. That takes no
state, sample or logarithm, so every scorer gets the same keys. The five entries are of one field,
and stand from coarse to fine.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import RESOLUTIONS, Bools, Bytes, Features, Floats, Ints
from stream_ftrl.config.base import Section
from stream_ftrl.config.events import (
    NUMERIC,
    POSITION,
    WHOLE_EVENT,
    FeatureSettings,
    history_name,
    prefix_of,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.paths import array_in, split_at_all
from stream_ftrl.events.xxh64 import hash_text, xxh64
from stream_ftrl.kernels import inline, kernel

ALL_OTHERS = "*"
IGNORE, CATEGORY, NUMBER, LOG, BUCKETS, CROSS, AUTO, VECTOR = range(8)
"""The kinds of rule. A list is a CATEGORY, and a dot has the kind of number that it is read as."""
RULE = np.dtype(
    [
        ("name", "u8"),  # the hash of the field's dotted name
        ("default_key", "u8"),  # of a position field, for an event that lacks it
        ("kind", "i4"),
        ("max_items", "i4"),
        ("first", "i4"),  # its range of `bounds`, or of `parts` for a cross; a vector's line
        ("stop", "i4"),
        ("separator", "u1"),
        ("emits", "?"),  # whether it has entries of its own, and is not only a part of others
        ("interacts", "?"),
        ("crossed", "?"),  # whether it is a part of a cross
        ("listed", "?"),  # whether the spec names it, so that an object here is not walked into
        ("entered", "?"),  # whether it is an array that the spec names only in paths into it
        ("is_dot", "?"),
    ],
    align=True,
)
DOT = np.dtype([("rule", "i8"), ("left", "i8"), ("right", "i8")])
"""The rules of a dot product and of its two vectors."""
REACH = np.dtype([("rule", "i8"), ("start", "i8"), ("split", "i8"), ("end", "i8")])
"""A rule whose name goes into an array, and the bytes of its path in `reach_paths`.

The path is `split` where it takes all the elements. If it does not, that is -1.
"""

SHIFTS = (24, 22, 20, 17, 14)
"""For each resolution: how many low bits of the float32 are cut off."""
GROUPING = 1
"""The resolution of crosses and slices: 16, 24, 32, 48, 64 and so on."""
_ALL_BUT_SIGN = 0x7FFFFFFF


def field_id(name: str) -> int:
    """Return what `Features.fields` holds for a field: the low half of its name's hash."""
    return hash_text(name) & 0xFFFFFFFF


def absence_key(name: str) -> int:
    """Return the key that the trainer gives a position that an event lacks: that of empty text."""
    return hash_text("", hash_text(name))


def numeric_keys(name: str, buckets: int) -> list[int]:
    """Return the keys that a field can have as a plain number, or with so many bounds."""
    return [hash_text(str(text), hash_text(name)) for text in ("", *range(buckets + 1))]


class FeatureSpec(Section):
    """All that a scorer needs of the settings to read an event as the trainer did."""

    id: tuple[str, ...] = ()
    """The paths of the id's parts."""
    each: str | None = None
    """The path of a slate's array."""
    path: str
    """Dotted path of the object that holds the features."""
    fields: dict[str, FeatureSettings]

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the spec of these settings, in which `"*"` leaves out ids, times and the like."""
        events = settings.impressions
        fields = dict(settings.features)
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
        for path in events.logged_prediction, events.arm:
            if path and path.startswith(prefix):
                fields = {path.removeprefix(prefix): FeatureSettings(kind="ignore")} | fields
        return cls(id=events.id_parts, each=events.each, path=events.features, fields=fields)

    @property
    def needs_positions(self) -> bool:
        """Whether a slate's items must be given their `$position`."""
        return any(name.endswith(POSITION) for name in self.inputs)

    @property
    def item(self) -> str:
        """The name of a slate's item among the features. Empty unless it lies within them."""
        prefix = prefix_of(self.path)
        return self.each.removeprefix(prefix) if self.each and self.each.startswith(prefix) else ""

    @property
    def listed(self) -> list[str]:
        """The fields that are features by their own name."""
        return [n for n, f in self.fields.items() if n != ALL_OTHERS and f.kind != "ignore"]

    @property
    def inputs(self) -> list[str]:
        """The fields of an event that are read by name, as features or as parts of one."""
        names = (part for name in self.listed for part in self.fields[name].of or [name])
        return list(dict.fromkeys(names))

    @property
    def explored(self) -> list[str]:
        """The fields whose new values a `Chooser` gives a chance."""
        return [name for name, field in self.fields.items() if field.explore]

    @property
    def with_history(self) -> list[str]:
        """The fields that have history, in an order that does not depend on the settings'."""
        return sorted(name for name, field in self.fields.items() if field.history)

    @property
    def histories(self) -> list[str]:
        """The names of their histories, which are fields too."""
        return list(map(history_name, self.with_history))

    @property
    def vectors(self) -> list[str]:
        """The arrays that are read for a dot product, and for nothing else."""
        return sorted({part for f in self.fields.values() if f.kind == "dot" for part in f.of})

    @property
    def takes_others(self) -> bool:
        """Whether fields that are not named are features too."""
        return ALL_OTHERS in self.fields and self.fields[ALL_OTHERS].kind != "ignore"

    def hashes_as(self, other: Self) -> bool:
        """Return whether two specs differ at most in what is explored, which changes no key."""
        unexplored: Any = {"fields": {"__all__": {"explore"}}}
        return self.model_dump(exclude=unexplored) == other.model_dump(exclude=unexplored)

    def has_resolutions(self, name: str) -> bool:
        """Return whether a field is a number that is read at any scale."""
        field = self.fields.get(name) or self.fields.get(ALL_OTHERS)
        return field is not None and field.has_resolutions

    def reading(self, name: str) -> str:
        """Describe what gives a field's keys and values their meaning. Empty for no feature."""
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


class FieldRules(NamedTuple):
    """A feature spec in the form that kernels read. A rule's *number* is its index in `rules`."""

    rules: Any
    """A `RULE` for each field. Rule 0 is for all other fields. Crosses come last."""
    by_name: Ints
    """Finds a rule's number by its name's hash, with linear probing. 0 is an empty cell."""
    bounds: Floats
    """Of the buckets of all fields."""
    parts: Ints
    """The rules whose keys a row remembers: the crosses' parts, the vectors and the `positions`."""
    positions: Ints
    """The rules of the position fields that are filled in where an event lacks them."""
    dots: Any
    path: Bytes
    """Of the object that holds the features. Empty for the event itself."""
    reaches: Any
    reach_paths: Bytes

    @classmethod
    def of(
        cls, spec: FeatureSpec, first_places: Mapping[str, int], unread: Collection[str] = ()
    ) -> Self:
        """Build the rules. `first_places` has the key of each position that an event lacks.

        The fields in `unread` count as absent from every event.
        """
        others = spec.fields.get(ALL_OTHERS, FeatureSettings(kind="ignore"))
        crosses = {name: f for name, f in spec.fields.items() if f.kind == "cross"}
        crossed = {part for cross in crosses.values() for part in cross.of}
        plain = {name: field for name, field in spec.fields.items() if name not in crosses}
        vectors = spec.vectors
        # Parts of other fields, and arrays that paths go into, need rules though none is listed.
        fields = dict.fromkeys(sorted({*crossed, *first_places, *unread, *vectors}), others) | plain
        entered = {array for array in map(array_in, fields) if array} - fields.keys()
        fields = {ALL_OTHERS: others} | dict.fromkeys(sorted(entered), others) | fields | crosses

        names = list(fields)
        rules = np.zeros(len(fields), RULE)
        bounds: list[float] = []
        parts: list[int] = []
        for number, (name, field) in enumerate(fields.items()):
            rule = rules[number]
            if name in crosses:
                rule["first"] = len(parts)
                parts += map(names.index, field.of)
                rule["stop"] = len(parts)
            else:
                rule["first"] = len(bounds)
                bounds += field.buckets
                rule["stop"] = len(bounds)
            has_ranges = field.buckets or (field.has_resolutions and name in plain)
            kind = CATEGORY if name in crossed and not has_ranges else _kind(field)
            if name in vectors:
                kind = VECTOR
                rule["first"] = 2 * vectors.index(name)
            rule["name"] = hash_text(name)
            rule["default_key"] = first_places.get(name, 0)
            rule["kind"] = IGNORE if name in unread else kind
            rule["max_items"] = field.max_items
            rule["separator"] = ord(field.separator or "\0")
            rule["emits"] = kind == _kind(field) and kind != IGNORE
            rule["interacts"] = not field.linear_only
            rule["crossed"] = name in crossed
            rule["listed"] = number > 0 and name not in entered and field.kind != "dot"
            rule["entered"] = name in entered
            rule["is_dot"] = field.kind == "dot"

        positions = list(map(names.index, first_places))
        parts += map(names.index, vectors)
        dots = [tuple(map(names.index, (n, *f.of))) for n, f in plain.items() if f.kind == "dot"]
        path = b"" if spec.path == WHOLE_EVENT else spec.path.encode()
        reaches, reach_paths = _reaches(names, rules)
        return cls(
            rules=rules,
            by_name=_by_name(rules),
            bounds=np.array(bounds, np.float32),
            parts=np.array(parts + positions, np.int64),
            positions=np.array(positions, np.int64),
            dots=np.array(dots, DOT),
            path=np.frombuffer(path, np.uint8),
            reaches=reaches,
            reach_paths=reach_paths,
        )


def _kind(field: FeatureSettings) -> int:
    """Return the kind of rule that a field has by its own settings."""
    if field.kind in NUMERIC:
        transforms = {"auto": AUTO, "log": LOG, "none": NUMBER}
        return BUCKETS if field.buckets else transforms[field.transform]
    return {"ignore": IGNORE, "cross": CROSS}.get(field.kind, CATEGORY)


def _by_name(rules: Any) -> Ints:
    """Return the table that `row.rule_of` searches. Crosses are not in it: no member is one."""
    table = np.zeros(4 << len(rules).bit_length(), np.int64)
    for number, name in enumerate(rules["name"].tolist()):
        if number and rules["kind"][number] != CROSS:
            at = name % len(table)
            while table[at]:
                at = (at + 1) % len(table)
            table[at] = number
    return table


def _reaches(names: list[str], rules: Any) -> tuple[Any, Bytes]:
    """Return a `REACH` for each field whose name goes into an array, and the paths' bytes."""
    reaches = []
    paths = b""
    for number, name in enumerate(names):
        if array_in(name) and rules[number]["kind"] not in (IGNORE, CROSS):
            outer, *inner = (part.encode() for part in split_at_all(name))
            start = len(paths)
            split = start + len(outer) if inner else -1
            paths += b"".join([outer, *inner])
            reaches.append((number, start, split, len(paths)))
    return np.array(reaches, REACH), np.frombuffer(paths, np.uint8)


@inline
def cell_of(value: float, shift: int) -> int:
    """Return a number's cell at one resolution. Both zeros are in cell 0."""
    bits = int(np.int64(np.float32(value).view(np.uint32)))
    return bits >> shift if bits & _ALL_BUT_SIGN else 0


@inline
def key_of(cell: int, shift: int, name: np.uint64, text: Bytes) -> np.uint64:
    """Return a cell's key: the hash of its three little-endian bytes and of its shift."""
    text[0] = cell & 0xFF
    text[1] = cell >> 8 & 0xFF
    text[2] = cell >> 16
    text[3] = shift
    return xxh64(text, 0, 4, name)


def grouping_entries(features: Features) -> tuple[Ints, Ints]:
    """Return the entries by which rows are grouped, and the row of each. A number has one."""
    entries = np.flatnonzero(at_resolution(features, GROUPING))
    return entries, features.starts.searchsorted(entries, "right") - 1


def at_resolution(features: Features, resolution: int) -> Bools:
    """Return a mask of all entries but those of each number's other resolutions.

    A number is known by its run of five entries of one field, with the value 1.
    """
    fields = features.fields
    size = len(features.keys)
    follows = np.zeros(size + RESOLUTIONS, np.bool_)
    follows[1:size] = (fields[1:] == fields[:-1]) & (features.values[1:] == 1)
    follows[features.starts] = False
    firsts = ~follows[:size]
    for later in range(1, RESOLUTIONS):
        firsts &= follows[later : size + later]
    others = np.delete(np.arange(RESOLUTIONS), resolution)
    kept = np.ones(size, np.bool_)
    kept[np.flatnonzero(firsts)[:, None] + others] = False
    return kept


def range_of(name: str, key: int) -> str | None:
    """Return the range of numbers that a key stands for, such as `16..24`, if it is a cell's.

    There are few enough cells to try them all.
    """
    seed = np.uint64(hash_text(name))
    text = np.empty(4, np.uint8)
    for shift in SHIFTS:
        cell = _cell_with(np.uint64(key), shift, seed, text)
        if cell >= 0:
            ends = (np.array([cell, cell + 1], np.uint32) << shift).view(np.float32).tolist()
            return "..".join(f"{end:g}" for end in sorted(ends)) if cell else "0"
    return None


@kernel
def _cell_with(key: np.uint64, shift: int, name: np.uint64, text: Bytes) -> int:
    """Return the cell that has this key at one resolution, or -1."""
    for cell in range(1 << (32 - shift)):
        if key_of(cell, shift, name, text) == key:
            return cell
    return -1
