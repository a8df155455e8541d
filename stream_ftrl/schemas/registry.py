"""The Schema Registry, through Confluent's client. Its failures are never a record's fault."""

import time
from typing import Any
from uuid import UUID

from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.client import Properties

_NO_SUCH_SCHEMA = 40403
_TIMEOUT_SECONDS = 10
_LAG_SECONDS = 3.0  # for which a replica may lack a schema that a producer already uses
_UNKNOWN_SECONDS = 60.0  # for which an unknown schema is not asked for again


class RegistryError(StreamFtrlError):
    """No fault of the record, so it must not be counted as malformed."""


class Registry:
    def __init__(self, format: str, properties: Properties) -> None:
        from confluent_kafka.schema_registry import SchemaRegistryClient

        typed = {"timeout": _TIMEOUT_SECONDS, **dict(map(_typed, properties.items()))}
        self._client: Any = SchemaRegistryClient.new_client(typed)
        self._form = "serialized" if format == "protobuf" else None
        self._known: dict[int | UUID, Any] = {}
        self._unknown: set[int | UUID] = set()
        self._unknown_since = 0.0

    def schema(self, schema_id: int | UUID) -> Any:
        """None if the registry says that it has no such schema."""
        if time.monotonic() - self._unknown_since > _UNKNOWN_SECONDS:
            self._unknown.clear()
        if schema_id in self._known or schema_id in self._unknown:
            return self._known.get(schema_id)
        # Garbage has countless ids, and must not make each of them wait.
        deadline = time.monotonic() + (_LAG_SECONDS if len(self._unknown) < 3 else 0)
        while not (schema := self._fetch(schema_id)):
            if time.monotonic() >= deadline:
                self._unknown_since = self._unknown_since if self._unknown else time.monotonic()
                self._unknown.add(schema_id)
                return None
            time.sleep(_LAG_SECONDS / 6)
        self._known[schema_id] = schema
        return schema

    def referenced(self, reference: Any) -> Any:
        try:
            found = self._client.get_version(reference.subject, reference.version, True, self._form)
        except Exception as error:
            raise _failure(error) from None
        return found.schema

    def _fetch(self, schema_id: int | UUID) -> Any:
        try:
            if isinstance(schema_id, UUID):
                schema = self._client.get_schema_by_guid(str(schema_id), fmt=self._form)
            else:
                schema = self._client.get_schema(schema_id, fmt=self._form)
            return schema.schema_str[0] and schema  # an answer without a schema is a failure
        except Exception as error:
            code = getattr(error, "error_code", None)
            # An older registry has no route for GUIDs, and garbage can start like one.
            if code == _NO_SUCH_SCHEMA or (code == 404 and isinstance(schema_id, UUID)):
                return None
            raise _failure(error) from None


def _failure(error: Exception) -> RegistryError:
    status = getattr(error, "http_status_code", None)
    cause = f"HTTP {status}" if status else type(error).__name__
    return RegistryError(f"the Schema Registry failed ({cause}). Check `schema_registry`.")


def _typed(setting: tuple[str, str]) -> tuple[str, str | int]:
    """Settings are text, and this client wants its numbers as numbers."""
    name, value = setting
    numeric = name.endswith(("retries", ".ms", ".sec", "timeout", "capacity")) and value.isdecimal()
    return name, int(value) if numeric else value
