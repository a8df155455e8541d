"""The server's routes: what each takes and answers, and the ASGI application that serves them.

Each request and answer is declared once, as a struct. msgspec reads and writes the JSON by it, and
derives its schema for /openapi.json. A request takes about a millisecond, so it runs on the event
loop.
"""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from hmac import compare_digest
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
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
from stream_ftrl.serving.arms import Arms
from stream_ftrl.serving.chooser import decide
from stream_ftrl.serving.http.metrics import ServerMetrics
from stream_ftrl.serving.ranking import Ranking
from stream_ftrl.serving.reading.requests import MEMBERS, check_context, decoded, without_nan
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.serving.source import ModelSource

_SAMPLE_MILLISECONDS = 250  # between the events whose values are looked up by name
_MOST_EXPLAINED = 300  # features: their pairs are many
_UNFIT = "the body does not fit"
_REFUSALS = {
    "400": "The body is not JSON of this form.",
    "401": "The bearer token is missing or wrong.",
    "413": "The body is too large.",
    "422": "There are too many candidates.",
}

# Events stay raw JSON, which only the scanner reads.
_Event = Annotated[
    Raw,
    Meta(
        description="An impression in the shape that was learnt.",
        extra_json_schema={"type": "object"},
    ),
]
_Candidates = Annotated[
    list[Raw],
    Meta(description="Events, each merged over the context. Leave them out to score a slate."),
]
# msgspec writes NaN as null.
_Chance = Annotated[
    Annotated[float, Meta(ge=0, le=1)] | None, Meta(description="Null if it cannot be scored.")
]
_Propensity = Annotated[float, Meta(gt=0, le=1)]
_Version = Annotated[int, Meta(description="Of the weights.")]
_BY_MODEL = Meta(description="By a model's name.")


class _RankRequest(Struct, forbid_unknown_fields=True):
    context: _Event
    candidates: _Candidates | UnsetType = UNSET


class _ChooseRequest(_RankRequest):
    count: Annotated[int, Meta(ge=1, description="How many to choose.")] = 1
    explore: Annotated[bool, Meta(description="False sorts by score alone.")] = True
    seed: Annotated[int | None, Meta(description="Makes the answer repeatable.")] = None


class _CandidateError(Struct):
    index: int
    error: str


class _RankAnswer(Struct):
    predictions: Sequence[_Chance]
    version: _Version
    errors: list[_CandidateError] | UnsetType = UNSET


class _ChooseAnswer(Struct):
    chosen: Annotated[
        list[Annotated[int, Meta(ge=0)]], Meta(description="Places of candidates, best first.")
    ]
    scores: Annotated[list[float | None], Meta(description="The formula on the plain predictions.")]
    predictions: Annotated[dict[str, list[_Chance]], _BY_MODEL]
    propensities: Annotated[
        list[_Propensity],
        Meta(
            description="For each chosen candidate, "
            "an estimate of its chance to be among the chosen."
        ),
    ]
    versions: Annotated[dict[str, _Version], _BY_MODEL]
    errors: list[_CandidateError]
    place_propensities: Annotated[
        list[_Propensity] | UnsetType,
        Meta(description="With a count over 1: each one's chance to be at its place."),
    ] = UNSET
    arm: Annotated[
        str | UnsetType | None,
        Meta(description="In an experiment: the arm's name, or null if the context has no id."),
    ] = UNSET


class _PredictAnswer(Struct, kw_only=True):
    prediction: _Chance
    error: str | UnsetType = UNSET
    version: _Version


class _ExplainAnswer(Struct):
    prediction: _Chance
    version: _Version
    error: str | UnsetType = UNSET
    bias: float | UnsetType = UNSET
    fields: dict[str, float] | UnsetType = UNSET
    pairs: dict[str, float] | UnsetType = UNSET


class _Refusal(Struct):
    error: str


_RANK = msgspec.json.Decoder(_RankRequest)
_CHOOSE = msgspec.json.Decoder(_ChooseRequest)


class Guards(NamedTuple):
    token: str
    """Empty if none is needed."""
    max_body_bytes: int
    max_candidates: int


class Routes:
    def __init__(
        self,
        sources: Mapping[str, ModelSource],
        arms: Arms,
        uniform: float,
        guards: Guards,
        metrics: ServerMetrics,
    ) -> None:
        """Only /v1/choose uses more than the first model."""
        self._sources = sources
        self._arms = arms
        self._uniform = uniform
        self._guards = guards
        self._first = next(iter(sources))
        self._metrics = metrics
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

    def _post(self, path: str, answer: Callable[[ServedModel, bytes], Struct]) -> Route:
        async def endpoint(request: Request) -> Response:
            started, code = time.perf_counter(), 500
            try:
                body = without_nan(await self._body(request))
                response, code = _json(answer(self._sources[self._first].model, body)), 200
            except HTTPException as refusal:
                code = refusal.status_code
                response = _json(_Refusal(refusal.detail), code, refusal.headers)
            except StreamFtrlError as error:
                response = _json(_Refusal(str(error)), code := 400)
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

    def _choose(self, _: ServedModel, body: bytes) -> _ChooseAnswer:
        request = decoded(_CHOOSE, body, _UNFIT)
        context, candidates = self._events(request)
        arm = self._arms.of(context)
        models = {name: self._sources[name].model for name in arm.formula.models}
        events = context if candidates is None else Blobs.of([context, *candidates])
        choice = decide(
            arm.formula, models, events, request.count, request.explore, request.seed, self._uniform
        )
        self._count(models, context, candidates, len(choice.scores), choice.errors)
        if choice.chosen:
            self._metrics.count_choice(choice.changed)
        if self._arms.arms:
            self._metrics.count_arm(arm.name)
        return _ChooseAnswer(
            chosen=choice.chosen,
            scores=choice.scores.tolist(),
            predictions={name: each.tolist() for name, each in choice.predictions.items()},
            propensities=choice.propensities,
            versions=choice.versions,
            errors=_listed(choice.errors),
            place_propensities=choice.place_propensities if request.count > 1 else UNSET,
            arm=arm.name if self._arms.arms else UNSET,
        )

    def _rank(self, model: ServedModel, body: bytes) -> _RankAnswer:
        ranking = self._counted(model, *self._events(decoded(_RANK, body, _UNFIT)))
        errors = _listed(ranking.errors) if ranking.errors else UNSET
        return _RankAnswer(ranking.tolist(), ranking.version, errors)

    def _events(self, request: _RankRequest) -> tuple[bytes, list[Any] | None]:
        check_context(context := bytes(request.context))
        candidates = None if request.candidates is UNSET else request.candidates
        if len(candidates or ()) > (most := self._guards.max_candidates):
            raise HTTPException(422, f"there are over {most} candidates: see --max-candidates")
        return context, candidates

    def _predict(self, model: ServedModel, body: bytes) -> _PredictAnswer:
        decoded(MEMBERS, body, _UNFIT)
        ranking = self._counted(model, body, None)
        error = (
            ranking.errors.get(0)
            if len(ranking) == 1
            else f"it is a slate of {len(ranking)} items: use /v1/rank"
        )
        if error:
            return _PredictAnswer(prediction=None, error=error, version=ranking.version)
        return _PredictAnswer(prediction=float(ranking[0]), version=ranking.version)

    def _explain(self, model: ServedModel, body: bytes) -> _ExplainAnswer | _PredictAnswer:
        answer = self._predict(model, body)
        if answer.error is not UNSET:
            return answer
        terms = model.explain(_item(model, body, 0), _MOST_EXPLAINED)
        return _ExplainAnswer(answer.prediction, answer.version, **terms)

    def _counted(self, model: ServedModel, context: bytes, candidates: list[Any] | None) -> Ranking:
        if candidates is None:
            ranking = model.score_logged(context).ranking()
        else:
            ranking = model.score(Scanned.of(Blobs.of([context, *candidates]))).ranking()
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
        has_slates = any(model.spec.each for model in models.values())
        for name, model in models.items():
            if candidates:
                item = model.merged_item(context, bytes(candidates[row]))
            elif model.spec.each or not has_slates:
                item = _item(model, context, row)
            else:
                continue
            self._metrics.count_values(name, model.known(item))


def _listed(errors: Mapping[int, str]) -> list[_CandidateError]:
    return [_CandidateError(index, cause) for index, cause in sorted(errors.items())]


def _item(model: ServedModel, event: bytes, item_index: int) -> bytes:
    return model.items(Records.of(Blobs.of([event])))[0].values.item(item_index)


def _json(content: Any, code: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), code, headers, "application/json")


def description(most_candidates: int, guarded: bool) -> dict[str, Any]:
    """Return the OpenAPI document of a server with this limit, and with a token if `guarded`."""
    choose = _schema(_ChooseRequest)
    rank = _schema(_RankRequest)
    for request in (choose, rank):
        request["properties"]["candidates"]["maxItems"] = most_candidates
    event = _schema(_Event)
    return {
        "openapi": "3.1.0",
        "info": {"title": "stream-ftrl", "version": __version__},
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if guarded else [],
        "paths": {
            "/v1/choose": _post_path("The candidates to show.", choose, _ChooseAnswer),
            "/v1/rank": _post_path("The chance of a click for each candidate.", rank, _RankAnswer),
            "/v1/predict": _post_path("The chance of a click.", event, _PredictAnswer),
            "/v1/explain": _post_path("The terms of the logit.", event, _ExplainAnswer),
            "/healthz": _get_path("The server is alive."),
            "/readyz": _get_path("The server has weights."),
            "/metrics": _get_path("Metrics for Prometheus."),
        },
    }


def _post_path(summary: str, request: dict[str, Any], answer: type[Struct]) -> dict[str, Any]:
    body = _json_body(summary, request) | {"required": True}
    refusals = {code: _json_body(why, _schema(_Refusal)) for code, why in _REFUSALS.items()}
    responses = {"200": _json_body("The answer.", _schema(answer)), **refusals}
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def _get_path(summary: str) -> dict[str, Any]:
    text = {"description": summary, "content": {"text/plain": {"schema": _schema(str)}}}
    return {"get": {"summary": summary, "security": [], "responses": {"200": text}}}


def _json_body(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _schema(kind: Any) -> dict[str, Any]:
    """Return a type's JSON Schema, with each struct written out where it is used.

    A reference or a title would make the struct's name public.
    """
    [schema], structs = msgspec.json.schema_components([kind], ref_template="{name}")
    for struct in structs.values():
        del struct["title"]

    def written_out(node: dict[str, Any]) -> dict[str, Any]:
        return {
            key: written_out(value) if isinstance(value, dict) else value
            for key, value in (structs[node["$ref"]] if "$ref" in node else node).items()
        }

    return written_out(schema)
