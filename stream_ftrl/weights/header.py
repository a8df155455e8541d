"""What a version of the weights says about itself, and what a reader needs to compute it."""

from typing import Any, Self

import msgspec

from stream_ftrl.batches import Weights
from stream_ftrl.config.events import NUMERIC, POSITION, FeatureSettings, stored_fields
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.weights import Encoding
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.paths import array_in

FORMAT = 3
_KINDS = ("category", "number", "dot", "list", "cross")
_OPTIONS = ("buckets", "separator", "linear_only")
_OTHERS = ("log", "array_paths", "slates", "first_places", "q2.13", "overflow", "corrections")
_KNOWN = (*_KINDS, *_OPTIONS, *_OTHERS, "resolutions")


class UnknownRequirementError(StreamFtrlError):
    """The weights are whole, but a later release wrote them."""


class Header(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    """0 for weights that were written to a file and never published."""
    parent: int | None = None
    """The version that a delta changes. None in a full version."""
    published_at: int
    clock: int | None
    """The event time that learning had reached."""
    examples: int
    encoding: Encoding
    spec: FeatureSpec
    first_places: dict[str, int] = {}
    """By a position's name, the key that it gets in an event that lacks it."""
    learnt_fields: tuple[int, ...] = ()
    """With `"*"`, the ids of the model's fields. Empty if they are not known."""
    spreads: dict[str, float] = {}
    """By an explored field's name, the standard deviation of a value that has no evidence."""

    @classmethod
    def of(
        cls, settings: Settings, version: int, clock: int | None, examples: int, now: int
    ) -> Self:
        return cls(
            version=version,
            published_at=now,
            clock=clock,
            examples=examples,
            encoding=settings.weights.encoding,
            spec=FeatureSpec.of(settings),
        )

    def describing(self, weights: Weights) -> Self:
        """With what was found in the data."""
        places, fields = dict(weights.first_places), tuple(sorted(weights.fields))
        return msgspec.structs.replace(
            self, first_places=places, learnt_fields=fields, spreads=dict(weights.spreads)
        )

    def is_position(self, name: str) -> bool:
        return name in self.first_places or name.endswith(POSITION)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        """Unknown keys are ignored, since whatever changes a prediction is in `requires`."""
        if unknown := [name for name in stored["requires"] if name not in _KNOWN]:
            names = msgspec.json.encode(unknown).decode()[1:-1]
            raise UnknownRequirementError(
                f"these weights need {names}, which this release cannot compute. "
                "Upgrade stream-ftrl."
            )
        fields = stored_fields(stored["spec"]["fields"])
        spec = FeatureSpec.model_validate(stored["spec"] | {"fields": fields}, extra="ignore")
        places = {name: int(key, 16) for name, key in stored.get("first_places", {}).items()}
        return msgspec.convert(stored | {"spec": spec, "first_places": places}, cls)

    def text(self, has_corrections: bool, has_overflow: bool) -> bytes:
        fields = {name: _options(field) for name, field in self.spec.fields.items()}
        spec = self.spec.model_dump(exclude={"fields"}) | {"fields": fields}
        stamp = {"format": FORMAT, "requires": self._requires(has_corrections, has_overflow)}
        # As text, since many readers of JSON round 64 bits.
        places = {name: f"{key:016x}" for name, key in self.first_places.items()}
        own = msgspec.structs.asdict(self) | {"spec": spec, "first_places": places}
        kept = {name: value for name, value in own.items() if value not in ({}, ())}
        return msgspec.json.encode(stamp | kept)

    def _requires(self, has_corrections: bool, has_overflow: bool) -> list[str]:
        spec = self.spec
        fields = [field for field in spec.fields.values() if field.kind != "ignore"]
        read = spec.fields if ALL_OTHERS in spec.fields else spec.listed
        paths = [spec.path, *read, *(part for field in fields for part in field.of)]
        uses = {
            **{kind: any(field.kind == kind for field in fields) for kind in _KINDS},
            **{name: any(getattr(field, name) for field in fields) for name in _OPTIONS},
            "log": any(field.transform == "log" for field in fields),
            "resolutions": any(field.has_resolutions for field in fields),
            "array_paths": any(map(array_in, paths)),
            "slates": spec.each,
            "first_places": self.first_places,
            "q2.13": self.encoding == "q2.13",
            "overflow": has_overflow,
            "corrections": has_corrections,
        }
        return sorted(name for name, used in uses.items() if used)


def _options(field: FeatureSettings) -> dict[str, Any]:
    """The kind and the transform are spelt out, so that a file does not hang on their defaults."""
    always: dict[str, str] = {"kind": field.kind}
    if field.kind in NUMERIC:
        always["transform"] = "none" if field.buckets else field.transform
    return always | field.model_dump(exclude_defaults=True)
