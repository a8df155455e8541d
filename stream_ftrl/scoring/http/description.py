"""The OpenAPI description of the routes."""

from importlib.metadata import version
from typing import Any

_EVENT = {"type": "object", "description": "An impression in the shape that was learnt."}
_CHANCE = {
    "type": ["number", "null"],
    "minimum": 0,
    "maximum": 1,
    "description": "Null if it cannot be scored.",
}
_TEXT, _VERSION = {"type": "string"}, {"type": "integer", "description": "Of the weights."}
_TERMS = {"type": "object", "additionalProperties": {"type": "number"}}
_REFUSALS = {
    "400": "The body is not JSON of this form.",
    "401": "The bearer token is missing or wrong.",
    "413": "The body is too large.",
    "422": "There are too many candidates.",
}


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


def _json(description: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _post(summary: str, request: Any, answer: Any) -> dict[str, Any]:
    refusals = {code: _json(why, _object("error", error=_TEXT)) for code, why in _REFUSALS.items()}
    body, responses = _json(summary, request), {"200": _json("The answer.", answer), **refusals}
    return {
        "post": {
            "summary": summary,
            "requestBody": body | {"required": True},
            "responses": responses,
        }
    }


def _get(summary: str) -> dict[str, Any]:
    text = {"description": summary, "content": {"text/plain": {"schema": _TEXT}}}
    return {"get": {"summary": summary, "security": [], "responses": {"200": text}}}


def description(most_candidates: int, guarded: bool) -> dict[str, Any]:
    candidates = {
        "type": "array",
        "maxItems": most_candidates,
        "description": "Events, each merged over the context. Leave them out to score a slate.",
    }
    errors = {
        "type": "array",
        "items": _object("index", "error", index={"type": "integer"}, error=_TEXT),
    }
    chances = {"type": "array", "items": _CHANCE}
    one = {"prediction": _CHANCE, "error": _TEXT, "version": _VERSION}
    terms = {"bias": {"type": "number"}, "fields": _TERMS, "pairs": _TERMS}
    rank = _object("context", context=_EVENT, candidates=candidates) | {
        "additionalProperties": False
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "stream-ftrl", "version": version("stream-ftrl")},
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if guarded else [],
        "paths": {
            "/v1/rank": _post(
                "The chance of a click for each candidate.",
                rank,
                _object(
                    "predictions", "version", predictions=chances, errors=errors, version=_VERSION
                ),
            ),
            "/v1/predict": _post(
                "The chance of a click.", _EVENT, _object("prediction", "version", **one)
            ),
            "/v1/explain": _post(
                "The terms of the logit.", _EVENT, _object("prediction", "version", **one, **terms)
            ),
            "/healthz": _get("The server is alive."),
            "/readyz": _get("The server has weights."),
            "/metrics": _get("Metrics for Prometheus."),
        },
    }
