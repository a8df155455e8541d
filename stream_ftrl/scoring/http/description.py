"""The OpenAPI description of the routes."""

from typing import Any

from stream_ftrl import __version__

_EVENT = {"type": "object", "description": "An impression in the shape that was learnt."}
_CHANCE = {
    "type": ["number", "null"],
    "minimum": 0,
    "maximum": 1,
    "description": "Null if it cannot be scored.",
}
_TEXT, _VERSION = {"type": "string"}, {"type": "integer", "description": "Of the weights."}
_TERMS = {"type": "object", "additionalProperties": {"type": "number"}}
_CHOOSING = {
    "count": {"type": "integer", "minimum": 1, "default": 1, "description": "How many to choose."},
    "explore": {"type": "boolean", "default": True, "description": "False sorts by score alone."},
    "seed": {"type": ["integer", "null"], "description": "Makes the answer repeatable."},
}
_REFUSALS = {
    "400": "The body is not JSON of this form.",
    "401": "The bearer token is missing or wrong.",
    "413": "The body is too large.",
    "422": "There are too many candidates.",
}


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


def _array(items: Any, description: str) -> dict[str, Any]:
    return {"type": "array", "items": items, "description": description}


def _by_model(schema: Any) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": schema, "description": "By a model's name."}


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
    rank: dict[str, Any] = _object("context", context=_EVENT, candidates=candidates) | {
        "additionalProperties": False
    }
    choose = rank | {"properties": rank["properties"] | _CHOOSING}
    choice = {
        "chosen": _array({"type": "integer", "minimum": 0}, "Places of candidates, best first."),
        "scores": _array({"type": ["number", "null"]}, "The formula on the plain predictions."),
        "predictions": _by_model(chances),
        "propensities": _array(
            {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
            "For each chosen candidate, an estimate of its chance to be among the chosen.",
        ),
        "versions": _by_model(_VERSION),
        "errors": errors,
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "stream-ftrl", "version": __version__},
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if guarded else [],
        "paths": {
            "/v1/choose": _post("The candidates to show.", choose, _object(*choice, **choice)),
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
