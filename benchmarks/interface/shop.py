"""A simulated shop's traffic: nested events, with numbers, lists and members that come and go."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from stream_ftrl.events.schema import ROOT, Schema, Type
from stream_ftrl.tools.simulate.messages import Messages

START = 1_700_000_000_000
DURATION = 2 * 3600 * 1000  # of a log of any size, in milliseconds
_USERS, _PAGES, _ITEMS = 20_000, 2_000, 5_000
_BATCH = 8192

FEATURES = {
    "user.segment_ids": {"kind": "list", "separator": "|"},
    "item.tags": {"kind": "list", "separator": "|"},
    "user.age": "number",
    "user.past_orders": "number",
    "item.unit_price": "number",
    "slot": "position",
    "*": "category",
}


def _user(rng: random.Random, number: int) -> dict:
    user = {
        "visitor_id": f"u{number}",
        "geo": {"country": rng.choice(["DE", "FR", "PL", "US"]), "city": rng.randrange(300)},
        "past_orders": int(rng.paretovariate(1.2)) - 1,
        "is_member": rng.random() < 0.3,
        "segment_ids": [f"s{each}" for each in rng.sample(range(200), rng.randrange(6))],
    }
    if rng.random() < 0.6:
        user["age"] = rng.randrange(18, 80)
    return user


def _page(rng: random.Random, number: int) -> dict:
    page = {"path": f"/shop/{number % 40}/{number}", "device": rng.choice(["ios", "web", "app"])}
    if rng.random() < 0.3:
        words = rng.choices(["red", "größe", "shoe", '27"', "sale", "lamp"], k=rng.randrange(1, 4))
        page["search_text"] = " ".join(words)
    return page


def _item(rng: random.Random, number: int) -> dict:
    return {
        "sku": 100_000 + number,
        "brand": f"b{rng.randrange(150)}" if rng.random() < 0.9 else None,
        "unit_price": round(rng.lognormvariate(3, 1), 2),
        "tags": [f"t{each}" for each in rng.sample(range(80), 1 + int(rng.expovariate(0.6)) % 20)],
    }


@dataclass
class Batch:
    impressions: Messages
    clicks: Messages


class Shop:
    """A log of so many impressions, about a twentieth of which are clicked."""

    def __init__(self, size: int) -> None:
        rng = random.Random(0)
        self.size = size
        self._users = [_user(rng, number) for number in range(_USERS)]
        self._pages = [_page(rng, number) for number in range(_PAGES)]
        self._items = [_item(rng, number) for number in range(_ITEMS)]
        draws = np.random.default_rng(0)
        counts = np.array([_USERS, _PAGES, _ITEMS])
        self._choices = (counts ** draws.random((size, 3))).astype(int) - 1  # Zipf's law
        self._slots = draws.integers(8, size=size)
        self._times = START + np.arange(size) * DURATION // size
        appeal = draws.normal(0, 0.7, _ITEMS)[self._choices[:, 2]]
        self._labels = draws.random(size) < 0.07 * np.exp(appeal - 0.2 * self._slots)
        self._click_times = self._times + draws.exponential(20_000, size).astype(int)

    def events(self) -> Iterator[dict]:
        columns = self._choices.tolist(), self._slots.tolist(), self._times.tolist()
        for number, ((user, page, item), slot, time) in enumerate(zip(*columns, strict=True)):
            features = {
                "user": self._users[user],
                "page": self._pages[page],
                "item": self._items[item],
                "slot": slot,
            }
            yield {"impression_id": f"i{number}", "timestamp": time, "features": features}

    def request(self, candidates: int) -> tuple[dict, list[dict]]:
        """Return a context, and so many candidates with their bids."""
        context = {"features": {"user": self._users[0], "page": self._pages[0]}}
        items = self._items[:candidates]
        return context, [{"bid": item["unit_price"], "features": {"item": item}} for item in items]

    @cached_property
    def lines(self) -> list[bytes]:
        return list(map(msgspec.json.encode, self.events()))

    def batches(self) -> Iterator[Batch]:
        """Yield the impressions in batches, and then all clicks."""
        nothing = Messages([], [], np.empty(0, np.int64))
        lines = iter(self.lines)
        for first in range(0, self.size, _BATCH):
            values = list(islice(lines, _BATCH))
            keys = [b"i%d" % number for number in range(first, first + len(values))]
            yield Batch(Messages(keys, values, self._times[first : first + _BATCH]), nothing)
        clicked = np.flatnonzero(self._labels)
        clicked = clicked[np.argsort(self._click_times[clicked], kind="stable")]
        times = self._click_times[clicked]
        keys = [b"i%d" % number for number in clicked.tolist()]
        values = [
            b'{"impression_id":"%s","timestamp":%d}' % pair
            for pair in zip(keys, times.tolist(), strict=True)
        ]
        yield Batch(nothing, Messages(keys, values, times))

    @cached_property
    def table(self) -> pa.Table:
        """The labelled rows, with a column for each feature, such as `user.geo.city`."""
        events = pyarrow.json.read_json(pa.BufferReader(b"\n".join(self.lines)))
        table = pa.Table.from_struct_array(events["features"]).flatten().flatten()
        table = table.append_column("timestamp", events["timestamp"])
        return table.append_column("click", pa.array(self._labels.astype(np.int8)))

    def write_parquet(self, path: Path) -> Path:
        pyarrow.parquet.write_table(self.table, path)
        return path

    def write_csv(self, path: Path) -> Path:
        columns = {
            name: pyarrow.compute.binary_join(column, "|")
            if pa.types.is_list(column.type)
            else column
            for name, column in zip(self.table.column_names, self.table.columns, strict=True)
        }
        pyarrow.csv.write_csv(pa.table(columns), path)
        return path

    def protobuf_schema(self) -> Schema:
        """Return the types that the weights would carry, had the impressions been Protobuf."""
        event = json.loads(self.lines[0])
        event["features"]["user"]["age"] = 30
        event["features"]["page"]["search_text"] = "shoe"
        types = {"double": Type("double"), "boolean": Type("boolean")}
        _add_message(types, ROOT, event)
        return types


def _add_message(types: Schema, name: str, sample: dict) -> None:
    members = {}
    for field, value in sample.items():
        if isinstance(value, dict):
            _add_message(types, field, value)
            members[field] = field
        else:
            members[field] = {float: "double", bool: "boolean"}.get(type(value), "-")
    aliases = {_camel_case(field): field for field in sample if "_" in field}
    defaults = {
        field: type(value)() for field, value in sample.items() if isinstance(value, int | str)
    }
    types[name] = Type("record", members, aliases=aliases, defaults=defaults)


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)
