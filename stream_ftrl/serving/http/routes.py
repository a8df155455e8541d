"""The ASGI application. A request takes about a millisecond, so it runs on the event loop."""

import random
import time
from collections.abc import Callable, Mapping
from hmac import compare_digest
from typing import Annotated, Any, NamedTuple

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stream_ftrl import __version__
from stream_ftrl.batches import Blobs, Records
from stream_ftrl.clock import Timer
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.serving.chooser import decide
from stream_ftrl.serving.formula import Formula
from stream_ftrl.serving.http.metrics import ServerMetrics
from stream_ftrl.serving.requests import MEMBERS, check_context, decoded, merged, without_nan
from stream_ftrl.serving.served_model import Ranking, ServedModel
from stream_ftrl.serving.source import ModelSource

# MERGED: The OpenAPI description of the routes.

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


def _json_body(description: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _post(summary: str, request: Any, answer: Any) -> dict[str, Any]:
    refusals = {
        code: _json_body(why, _object("error", error=_TEXT)) for code, why in _REFUSALS.items()
    }
    body, responses = (
        _json_body(summary, request),
        {"200": _json_body("The answer.", answer), **refusals},
    )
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


_SAMPLE_MILLISECONDS = 250  # between the events whose values are looked up by name
_MOST_EXPLAINED = 300  # features: their pairs are many
_UNFIT = "the body does not fit"


class Guards(NamedTuple):
    token: str
    """Empty if none is needed."""
    max_body_bytes: int
    max_candidates: int


class _RankRequest(msgspec.Struct, forbid_unknown_fields=True):
    context: msgspec.Raw
    candidates: list[msgspec.Raw] | msgspec.UnsetType = msgspec.UNSET


class _ChooseRequest(_RankRequest):
    count: Annotated[int, msgspec.Meta(ge=1)] = 1
    explore: bool = True
    seed: int | None = None


_RANK, _CHOOSE = msgspec.json.Decoder(_RankRequest), msgspec.json.Decoder(_ChooseRequest)


class Routes:
    def __init__(
        self, sources: Mapping[str, ModelSource], formula: Formula, guards: Guards
    ) -> None:
        """Only /v1/choose uses more than the first model."""
        self._sources, self._formula, self._guards = sources, formula, guards
        self._first = next(iter(sources))
        self._metrics = ServerMetrics(self._first)
        self._sample_timer = Timer(_SAMPLE_MILLISECONDS, due_at_once=True)

    def application(self) -> Starlette:
        described = description(self._guards.max_candidates, bool(self._guards.token))
        return Starlette(
            routes=[
                self._post("/v1/choose", self._choose),
                self._post("/v1/rank", self._rank),
                self._post("/v1/predict", self._predict),
                self._post("/v1/explain", self._explain),
                Route("/healthz", lambda _: PlainTextResponse("serving\n")),
                Route("/readyz", lambda _: PlainTextResponse("serving\n")),
                Route("/metrics", self._metrics_page),
                Route("/openapi.json", lambda _: _json(described)),
            ]
        )

    def _metrics_page(self, _: Request) -> Response:
        models = {n: (each.model.header.version, each.age) for n, each in self._sources.items()}
        return PlainTextResponse(self._metrics.page(models))

    def _post(self, path: str, answer: Callable[[ServedModel, bytes], Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            started, code = time.perf_counter(), 500
            try:
                body = without_nan(await self._body(request))
                response, code = _json(answer(self._sources[self._first].model, body)), 200
            except HTTPException as refusal:
                code = refusal.status_code
                response = _json({"error": refusal.detail}, code, refusal.headers)
            except StreamFtrlError as error:
                response = _json({"error": str(error)}, code := 400)
            except ClientDisconnect:
                response = Response(status_code=(code := 400))
            finally:
                self._metrics.count_request(path, code, time.perf_counter() - started)
            return response

        return Route(path, endpoint, methods=["POST"])

    async def _body(self, request: Request) -> bytes:
        token, most = self._guards.token, self._guards.max_body_bytes
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if token and not (
            compare_digest(given.encode("latin-1"), token.encode()) and scheme.lower() == "bearer"
        ):
            raise HTTPException(
                401, "the bearer token is missing or wrong", {"www-authenticate": "Bearer"}
            )
        chunks, size = [], 0
        if int(request.headers.get("content-length", 0)) <= most:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > most:
                    break
            else:
                return b"".join(chunks)
        raise HTTPException(
            413, f"the body is over {most} bytes: see --max-body-bytes", {"connection": "close"}
        )

    def _choose(self, first: ServedModel, body: bytes) -> dict[str, Any]:
        request = decoded(_CHOOSE, body, _UNFIT)
        context, candidates = self._events(request)
        models = {name: each.model for name, each in self._sources.items()} | {self._first: first}
        events = context if candidates is None else Blobs.of([context, *candidates])
        choice = decide(self._formula, models, events, request.count, request.explore, request.seed)
        self._count(models, context, candidates, len(choice.scores), choice.errors)
        if choice.chosen:
            self._metrics.count_choice(choice.changed)
        return {
            "chosen": choice.chosen,
            "scores": choice.scores.tolist(),
            "predictions": {name: each.tolist() for name, each in choice.predictions.items()},
            "propensities": choice.propensities,
            "versions": choice.versions,
            "errors": _listed(choice.errors),
        }

    def _rank(self, model: ServedModel, body: bytes) -> dict[str, Any]:
        ranking = self._counted(model, *self._events(decoded(_RANK, body, _UNFIT)))
        # NaN is written as null.
        answer = {"predictions": ranking.tolist(), "version": ranking.version}
        return answer | {"errors": _listed(ranking.errors)} if ranking.errors else answer

    def _events(self, request: _RankRequest) -> tuple[bytes, list[Any] | None]:
        check_context(context := bytes(request.context))
        candidates = None if request.candidates is msgspec.UNSET else request.candidates
        if len(candidates or ()) > (most := self._guards.max_candidates):
            raise HTTPException(422, f"there are over {most} candidates: see --max-candidates")
        return context, candidates

    def _predict(self, model: ServedModel, body: bytes) -> dict[str, Any]:
        decoded(MEMBERS, body, _UNFIT)
        ranking = self._counted(model, body, None)
        error = (
            ranking.errors.get(0)
            if len(ranking) == 1
            else f"it is a slate of {len(ranking)} items: use /v1/rank"
        )
        answer = (
            {"prediction": None, "error": error} if error else {"prediction": float(ranking[0])}
        )
        return answer | {"version": ranking.version}

    def _explain(self, model: ServedModel, body: bytes) -> dict[str, Any]:
        answer = self._predict(model, body)
        if "error" in answer:
            return answer
        return answer | model.explain(_item(model, body, 0), _MOST_EXPLAINED)

    def _counted(self, model: ServedModel, context: bytes, candidates: list[Any] | None) -> Ranking:
        ranking = (
            model.rank_logged(context)
            if candidates is None
            else model.rank(Scanned.of(Blobs.of([context, *candidates])))
        )
        self._count({self._first: model}, context, candidates, len(ranking), ranking.errors)
        return ranking

    def _count(
        self,
        models: Mapping[str, ServedModel],
        context: bytes,
        candidates: list[Any] | None,
        size: int,
        errors: Mapping[int, str],
    ) -> None:
        self._metrics.count_events(size - len(errors), len(errors))
        if not (size and self._sample_timer.due()) or (row := random.randrange(size)) in errors:
            return
        event, place = (
            (merged(context, bytes(candidates[row])), 0) if candidates else (context, row)
        )
        is_slate = not candidates and any(model.spec.each for model in models.values())
        for name, model in models.items():
            if model.spec.each or not is_slate:
                self._metrics.count_values(name, model.known(_item(model, event, place)))


def _listed(errors: Mapping[int, str]) -> list[dict[str, Any]]:
    return [{"index": index, "error": cause} for index, cause in sorted(errors.items())]


def _item(model: ServedModel, event: bytes, place: int) -> bytes:
    return model.items(Records.of(Blobs.of([event])))[0].values.item(place)


def _json(content: Any, code: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), code, headers, "application/json")
