"""The HTTP routes."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from glmtune.core.config.options import ServeOptions
from glmtune.core.errors import first_line
from glmtune.serving.choice import Delta
from glmtune.serving.errors import ApiError
from glmtune.serving.requests import ChatRequest, CompletionRequest, GenerationRequest
from glmtune.serving.responses import Completion, Json
from glmtune.serving.served_model import ServedModel
from glmtune.serving.worker import Event, Task, Worker

log = logging.getLogger(__name__)

_CLIENT_CLOSED = 499
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def make_app(models: Mapping[str, ServedModel], worker: Worker, options: ServeOptions) -> FastAPI:
    """Build the app. The first of `models` is the default."""
    routes = _Routes(models, worker, options)
    # Without openapi_url there are no documentation pages, which would load scripts from the internet.
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY, dependencies=[Depends(routes.check_key)])
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.describe_model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.complete)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Routes:
    def __init__(self, models: Mapping[str, ServedModel], worker: Worker, options: ServeOptions) -> None:
        self._models, self._worker, self._options = models, worker, options
        self._started = int(time.time())
        self._tokenizing = asyncio.Lock()
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.

    async def check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = self._options.api_key
        if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise ApiError(401, message, "invalid_api_key")

    async def list_models(self) -> Json:
        return {"object": "list", "data": [await self.describe_model(name) for name in self._models]}

    async def describe_model(self, name: str) -> Json:
        return {"id": self._known(name), "object": "model", "created": self._started, "owned_by": "glmtune"}

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    def _known(self, name: str | None) -> str:
        if name and name not in self._models:
            message = f"There is no model {name[:200]!r}. The models are {', '.join(self._models)}."
            raise ApiError(404, message, "model_not_found", "model")
        return name or next(iter(self._models))

    async def _answer(self, request: Request, kind: type[GenerationRequest]) -> Response:
        body = kind.parse(await self._body(request))
        name = self._known(body.model)
        served = self._models[name]
        async with self._tokenizing:  # A long prompt must not hold up the replies that are being sent.
            self._worker.check_capacity()
            order, choices = await asyncio.to_thread(served.start, body, self._options)

        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def notify(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        task = Task(name, served.model, choices, notify)
        self._worker.submit(task)
        watcher = asyncio.create_task(self._abort_on_disconnect(request, task))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        completion = Completion(name, order, choices)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_chunks(completion, events, body.wants_usage), 200, headers, "text/event-stream")
        deltas = [delta async for delta in _deltas(events)]
        # Thousands of log-probabilities take a while to write.
        return await asyncio.to_thread(lambda: JSONResponse(completion.whole(deltas)))

    async def _body(self, request: Request) -> bytes:
        """Read the body up to its size limit. Content-Length may be missing, so the bytes are counted."""
        body, limit = bytearray(), self._options.max_body_size
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                message = f"The body is over {limit} bytes. Send less, or raise the server's --max-body-size."
                raise ApiError(413, message, "body_too_large")
        return bytes(body)

    async def _abort_on_disconnect(self, request: Request, task: Task) -> None:
        # A completed response also counts as a disconnection, so this always ends.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.abort(task)
        task.notify(ApiError(_CLIENT_CLOSED, "The client disconnected."))


async def _deltas(events: asyncio.Queue[Event]) -> AsyncIterator[Delta]:
    while (event := await events.get()) is not None:
        if isinstance(event, ApiError):
            raise event
        yield event


async def _chunks(completion: Completion, events: asyncio.Queue[Event], with_usage: bool) -> AsyncIterator[str]:
    def sse(*bodies: Json) -> str:
        # As ASCII, because some clients also split lines at characters such as U+2028.
        return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)

    yield sse(*completion.first_chunks())
    try:
        async for delta in _deltas(events):
            yield sse(*completion.chunks(delta))
    except ApiError as error:  # The status has been sent, so the error is an event.
        yield sse(error.body)
    else:
        yield (sse(completion.usage_chunk()) if with_usage else "") + "data: [DONE]\n\n"


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}. There are {routes}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(_CLIENT_CLOSED, "The client disconnected.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"{type(error).__name__}: {first_line(error)}")
    if error.status != _CLIENT_CLOSED:
        log.info("Status %d: %s", error.status, error)
    return JSONResponse(error.body, error.status, _HEADERS.get(error.status))
