"""Asks the Schema Registry for schemas, and tells a record's fault from the registry's.

A lookup ends in one of four ways:

- with the schema and all that it refers to, which are then kept for good;
- with `NoSchemaError`: the registry has no such schema for us, so the record is to blame;
- with `RegistryAwayError`, after which the caller may ask again as often as it likes;
- with `StreamFtrlError`, if the login is refused, or the URL is not a registry's.

Any bytes can look like a frame, so junk names countless schemas. `_Misses` bounds what they cost.
"""

import math
import re
import time
from collections import Counter
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote
from uuid import UUID

from stream_ftrl.errors import RegistryAwayError, StreamFtrlError
from stream_ftrl.sources.kafka.client import Properties
from stream_ftrl.sources.kafka.failures import attempts

SchemaId: TypeAlias = int | UUID
_Query: TypeAlias = dict[str, str]

_TIMEOUT_SECONDS = 5  # of a request, which a stop has to wait for
_PAUSE_SECONDS = 0.5
_BLIP_SECONDS = 3.0  # for which a failing registry is tried before it counts as away
_LAG_SECONDS = 3.0  # for which a replica may lack a schema that a producer already uses
_MISS_SECONDS = 60.0  # after which a schema that was refused is asked for again
_MOST_LAGS = 3  # that are waited out in that time
_MISSES_PER_SIGHTING = 50
_MOST_SIGHTED = 100_000
_NEAR = 100  # ids
_CONTEXT = re.compile(r":\.[^:]*:")
"""How the name of a subject in a named context begins."""
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class RegisteredSchema(NamedTuple):
    format: str
    """As in the settings: avro, protobuf or json."""
    text: str
    references: dict[str, "RegisteredSchema"]
    """By the names under which the schema imports them."""


class NoSchemaError(Exception):
    """A record names no schema that we can use. The message is the cause for the user."""


class _UnknownSchemaError(NoSchemaError):
    """The registry does not have the schema, or not yet."""


class _Misses:
    """The lookups of the last minute that gave no schema.

    The more there are, the more records must name an id before it is looked up. A real schema is
    named by record after record, so it soon gets there.
    """

    def __init__(self) -> None:
        self._causes: dict[tuple[SchemaId, str | None], str] = {}
        self._sightings: Counter[SchemaId] = Counter()
        self._since = -math.inf
        self._were_many = False
        self._lags = 0

    def cause(self, schema_id: SchemaId, subject: str | None) -> str | None:
        """Return why this lookup has lately failed, if it has."""
        age = time.monotonic() - self._since
        if age > _MISS_SECONDS:
            self._were_many = len(self._causes) > _MOST_LAGS and age < 2 * _MISS_SECONDS
            self._causes.clear()
            self._sightings.clear()
            self._lags = 0
            self._since = time.monotonic()
        return self._causes.get((schema_id, subject))

    def add(self, schema_id: SchemaId, subject: str | None, cause: str) -> None:
        self._causes[schema_id, subject] = cause

    def allows_lag(self, is_likely: bool) -> bool:
        """Return whether to wait for a schema that the registry lacks.

        Likely ids are counted apart, so that junk does not use up their waits.
        """
        if is_likely:
            self._lags += 1
            return self._lags <= _MOST_LAGS
        return len(self._causes) < _MOST_LAGS and not self._were_many

    def sight(self, schema_id: SchemaId) -> bool:
        """Count a record that names the id, and return whether enough have."""
        if len(self._sightings) > _MOST_SIGHTED:
            self._sightings.clear()
        self._sightings[schema_id] += 1
        return self._sightings[schema_id] > len(self._causes) // _MISSES_PER_SIGHTING


class Registry:
    """The schemas that records name, by their ids or GUIDs."""

    def __init__(self, format: str, properties: Properties) -> None:
        self._client = _Client(format, properties)
        self._found: dict[tuple[SchemaId, str | None], RegisteredSchema] = {}
        self._versions: dict[tuple[str, int], RegisteredSchema] = {}
        self._likely_ids: set[SchemaId] = set()
        """Those near one that was found, since a registry gives them out in order."""
        self._misses = _Misses()

    def schema(self, schema_id: SchemaId, subject: str | None) -> RegisteredSchema:
        """Return the schema that has this id in the subject's context."""
        if found := self._found.get((schema_id, subject)):
            return found
        if cause := self._misses.cause(schema_id, subject):
            raise NoSchemaError(cause)
        if not (schema_id in self._likely_ids or self._misses.sight(schema_id)):
            raise NoSchemaError("the record is one of many that name unknown schemas")
        try:
            found = self._resolved(self._await(schema_id, subject), ())
        except NoSchemaError as error:
            self._misses.add(schema_id, subject, str(error))
            raise
        self._found[schema_id, subject] = found
        if isinstance(schema_id, int):
            self._likely_ids.update(range(schema_id - _NEAR, schema_id + _NEAR))
        return found

    def _await(self, schema_id: SchemaId, subject: str | None) -> Any:
        """Return the registry's answer, once a replica that lags has it too."""
        try:
            return self._ask(schema_id, subject)
        except _UnknownSchemaError:
            if not self._misses.allows_lag(schema_id in self._likely_ids):
                raise
        for _ in attempts(_PAUSE_SECONDS, _LAG_SECONDS):
            with suppress(_UnknownSchemaError):
                return self._ask(schema_id, subject)
        return self._ask(schema_id, subject)

    def _ask(self, schema_id: SchemaId, subject: str | None) -> Any:
        name = f"schema {schema_id}"
        if isinstance(schema_id, UUID):  # it means the same in every context
            return self._client.get(name, f"schemas/guids/{schema_id}", {})
        path = f"schemas/ids/{schema_id}"
        if not subject:
            return self._client.get(name, path, {})
        try:
            return self._client.get(name, path, {"subject": subject})
        except NoSchemaError as refusal:  # the topic's subjects may be named in another way
            try:
                return self._client.get(name, path, {})
            except _UnknownSchemaError:
                raise refusal from None

    def _resolved(self, answer: Any, importers: tuple[tuple[str, int], ...]) -> RegisteredSchema:
        """Return an answer's schema with its references. `importers` have led to it."""
        context = _CONTEXT.match(answer.get("subject") or "")
        references = {}
        for reference in answer.get("references") or ():
            subject = reference["subject"]
            if context and not _CONTEXT.match(subject):
                subject = context[0] + subject
            references[reference["name"]] = self._version(subject, reference["version"], importers)
        format = answer.get("schemaType") or "AVRO"
        return RegisteredSchema(format.lower(), answer["schema"], references)

    def _version(
        self, subject: str, version: int, importers: tuple[tuple[str, int], ...]
    ) -> RegisteredSchema:
        key = subject, version
        name = f"version {version} of {subject}"
        if key in importers:
            raise NoSchemaError(f"{name} refers to itself")
        if key not in self._versions:
            path = f"subjects/{quote(subject, safe='')}/versions/{version}"
            answer = self._client.get(name, path, {"deleted": "true"})
            self._versions[key] = self._resolved(answer, (*importers, key))
        return self._versions[key]


class _Client:
    """Sends requests through Confluent's client, and says what their failures mean."""

    def __init__(self, format: str, properties: Properties) -> None:
        from confluent_kafka.schema_registry import SchemaRegistryClient

        # The client's own retries would sleep through a stop.
        defaults = {"timeout": _TIMEOUT_SECONDS, "max.retries": 0}
        client = SchemaRegistryClient.new_client(defaults | dict(map(_typed, properties.items())))
        # Its public calls drop the subject of an answer, whose context the references are in.
        self._rest: Any = client._rest_client
        self._form = {"format": "serialized"} if format == "protobuf" else {}
        self._last_good: tuple[str, _Query] | None = None
        self._has_answered = False
        self._outage: str | None = None
        """How the registry last failed, while it is away."""
        self._retry_at = 0.0

    def get(self, name: str, path: str, query: _Query) -> Any:
        """Return the answer that has a schema. `name` is for messages."""
        if not self._outage or time.monotonic() >= self._retry_at:
            for _ in attempts(_PAUSE_SECONDS, 0 if self._outage else _BLIP_SECONDS):
                began = time.monotonic()
                self._outage = None
                try:
                    answer = self._request(path, query)
                except Exception as error:  # of the network, the login, or reading the answer
                    self._raise_if_refused(error, name, path)
                    self._outage = _in_words(error)
                else:
                    self._has_answered = True
                    self._last_good = path, query
                    return answer
            # Timeouts must leave the caller most of its time.
            now = time.monotonic()
            self._retry_at = now + max(_PAUSE_SECONDS, 2 * (now - began))
        raise RegistryAwayError(
            f"the Schema Registry fails ({self._outage}). Check it, and `schema_registry`.",
            at_start=not self._has_answered,
        )

    def _request(self, path: str, query: _Query) -> Any:
        try:
            answer = self._rest.get(path, query | self._form)
        except Exception as error:
            if not (self._form and _status(error) == HTTPStatus.INTERNAL_SERVER_ERROR):
                raise
            # A registry may fail so if it is asked to serialize a schema that is not Protobuf.
            answer = self._rest.get(path, query)
            if answer.get("schemaType") == "PROTOBUF":
                raise
        if not (isinstance(answer, dict) and answer.get("schema")):
            raise ValueError("no schema")
        return answer

    def _raise_if_refused(self, error: Exception, name: str, path: str) -> None:
        """Raise unless waiting can help."""
        status = _status(error)
        if status == HTTPStatus.UNAUTHORIZED:
            raise StreamFtrlError(
                "the Schema Registry refused the login (HTTP 401). "
                "Check the credentials under `schema_registry`."
            ) from None
        if _is_unknown(error):
            self._has_answered = True
            raise _UnknownSchemaError(f"the Schema Registry has no {name}") from None
        is_refusal = 400 <= status < 500 and status not in _PASSING
        if is_refusal and self._is_for_one_schema(status, path):
            self._has_answered = True
            cause = f"the Schema Registry refuses {name} (HTTP {status})"
            if status == HTTPStatus.FORBIDDEN:
                cause += ": if it is yours, let the user in `schema_registry` read its subject"
            raise NoSchemaError(cause) from None
        if not self._has_answered and (is_refusal or isinstance(error, ValueError)):
            raise StreamFtrlError(
                f"no Schema Registry is at that address ({_in_words(error)}). "
                "Check `schema_registry.url`."
            ) from None

    def _is_for_one_schema(self, status: int, path: str) -> bool:
        """Whether a refusal is the registry's, and not what a gateway says to every request."""
        if not self._last_good:
            # An older registry has no route for GUIDs. For an id, a plain 404 means a wrong URL.
            is_guid = path.startswith("schemas/guids/")
            return is_guid or status in (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
        try:
            self._request(*self._last_good)
        except Exception as error:
            return _is_unknown(error)
        return True


def _status(error: Exception) -> int:
    return getattr(error, "http_status_code", 0)


def _is_unknown(error: Exception) -> bool:
    """Whether the registry says, by a code of its own, that it lacks a subject or a schema."""
    return getattr(error, "error_code", None) in range(40400, 40500)


def _in_words(error: Exception) -> str:
    """Describe a failure. The text of most is left out, since it might hold a secret."""
    name = type(error).__name__
    if status := _status(error):
        return f"HTTP {status}"
    if name == "ConnectError":
        return f"cannot connect: {error}"
    if name == "OAuthTokenError":
        return "the token endpoint gives no token"
    if isinstance(error, ValueError):
        return "its answer is no schema"
    return name


def _typed(setting: tuple[str, str]) -> tuple[str, str | int]:
    """Return a setting for the client, which wants its numbers as numbers and not as text."""
    name, value = setting
    numeric = name.endswith(("retries", ".ms", ".sec", "timeout", "capacity")) and value.isdecimal()
    return name, int(value) if numeric else value
