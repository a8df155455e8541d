"""Avro and Protobuf in Confluent's wire format, turned into JSON.

The rest of the pipeline sees only JSON, so every format gives the same feature keys.
"""

import time
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bools, Records
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.faults import MAX_RECORD_BYTES
from stream_ftrl.kafka.client import Properties

_JSON = msgspec.json.Encoder(decimal_format="number")
_SCHEMA_ID = slice(1, 5)
_NO_SUCH_SCHEMA = 40403
_TIMEOUT_SECONDS = 10
_LAG_SECONDS = 3.0  # for which a replica may lack a schema that a producer already uses
_UNKNOWN_SECONDS = 60.0  # for which an unknown schema is not asked for again


class RegistryError(StreamFtrlError):
    """No fault of the record, so it must not be counted as malformed."""


class Transcoder:
    def __init__(self, format: str, properties: Properties) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient

            typed = {"timeout": _TIMEOUT_SECONDS, **dict(map(_typed, properties.items()))}
            self._registry = _Registry(SchemaRegistryClient.new_client(typed))
            self._read = import_module(f"stream_ftrl.kafka.{format}").reader(self._registry)
        except ImportError:
            raise SettingsError(f"{format} needs: pip install 'stream-ftrl[{format}]'") from None
        except (TypeError, ValueError) as error:
            raise SettingsError(f"schema_registry: {error}") from None
        self._format = "serialized" if format == "protobuf" else None
        self._known: set[bytes] = set()
        self._unknown: set[bytes] = set()
        self._unknown_since = 0.0

    def to_json(self, records: Records) -> tuple[Records, Bools]:
        """The records with JSON values, and which could not be read. Those keep their bytes."""
        data, starts, ends = records.values
        values = list(map(data.tobytes().__getitem__, map(slice, starts.tolist(), ends.tolist())))
        failed = [False] * records.size
        if time.monotonic() - self._unknown_since > _UNKNOWN_SECONDS:
            self._unknown.clear()
        for row, value in enumerate(values):
            if 0 < len(value) <= MAX_RECORD_BYTES:  # the decoder names the fault of the others
                failed[row] = True
                if value[0] == 0 and len(value) >= 5 and self._has_schema(value[_SCHEMA_ID]):
                    try:
                        values[row], failed[row] = _JSON.encode(self._read(value)), False
                    except RegistryError:
                        raise
                    except Exception:  # the parsers raise all kinds on broken bytes
                        continue
        return records._replace(values=Blobs.of(values)), np.array(failed, np.bool_)

    def _has_schema(self, schema_id: bytes) -> bool:
        if schema_id in self._known or schema_id in self._unknown:
            return schema_id in self._known
        # Garbage has countless ids, and must not make each of them wait.
        deadline = time.monotonic() + (_LAG_SECONDS if len(self._unknown) < 3 else 0)
        while not self._registry.has(int.from_bytes(schema_id), self._format):
            if time.monotonic() >= deadline:
                self._unknown_since = self._unknown_since if self._unknown else time.monotonic()
                self._unknown.add(schema_id)
                return False
            time.sleep(_LAG_SECONDS / 6)
        self._known.add(schema_id)
        return True


class _Registry:
    """Confluent's client, whose every failure is told apart from those of the parsers."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def has(self, schema_id: int, format: str | None) -> bool:
        try:
            return bool(self._client.get_schema(schema_id, fmt=format).schema_str[0])
        except Exception as error:
            if getattr(error, "error_code", None) == _NO_SUCH_SCHEMA:
                return False
            raise _failure(error) from None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._client, name)

        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except Exception as error:
                raise _failure(error) from None

        return call


def _failure(error: Exception) -> RegistryError:
    status = getattr(error, "http_status_code", None)
    cause = f"HTTP {status}" if status else type(error).__name__
    return RegistryError(f"the Schema Registry failed ({cause}). Check `schema_registry`.")


def _typed(setting: tuple[str, str]) -> tuple[str, str | int]:
    """Settings are text, and this client wants its numbers as numbers."""
    name, value = setting
    numeric = name.endswith(("retries", ".ms", ".sec", "timeout", "capacity")) and value.isdecimal()
    return name, int(value) if numeric else value
