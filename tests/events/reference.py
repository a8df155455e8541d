"""Feature keys from Python's own JSON parser and the xxhash package."""

import json
import math
import struct
from decimal import Context, Decimal

import numpy as np
import xxhash

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher


def canonical(value):
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | Decimal):
        return f"{Decimal(value).normalize(Context(prec=999)):f}" if value else "0"
    return value


def key(name, value=""):
    text = value if isinstance(value, bytes) else canonical(value).encode()
    return xxhash.xxh64_intdigest(text, xxhash.xxh64_intdigest(name.encode()))


def cross(name, *keys):
    return key(name, struct.pack(f"<{len(keys)}Q", *keys))


def categories(text):
    """What `"*": category` makes of a record's features."""

    def walk(members, prefix):
        for name, value in members.items():
            if isinstance(value, dict):
                yield from walk(value, f"{prefix}{name}.")
            else:
                items = value if isinstance(value, list) else [value]
                keys = {key(prefix + name, item) for item in items if item is not None}
                yield from ((each, 1 / math.sqrt(len(keys))) for each in keys)

    return dict(walk(json.loads(text, parse_float=Decimal)["features"], ""))


def spec_of(features, /, **impressions):
    tree = {"name": "test", "features": features, "impressions": impressions}
    return FeatureSpec.of(build_settings(tree))


def hasher(features, /, **impressions):
    return Hasher(spec_of(features, **impressions))


def as_bytes(event):
    return event if isinstance(event, bytes) else json.dumps(event).encode()


def records(*events, keys=None, timestamp=-1):
    rows = np.arange(len(events))
    keys = Blobs.of(keys or [b""] * len(events))
    values = Blobs.of([as_bytes(event) for event in events])
    return Records(np.zeros_like(rows), rows, np.full_like(rows, timestamp), keys, values)
