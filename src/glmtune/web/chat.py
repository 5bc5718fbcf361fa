"""The side-by-side chat: start `glmtune serve` for a run, and relay its replies to the page."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Literal

import httpx
from pydantic import BaseModel

from glmtune.core.config.options import DecodingOptions
from glmtune.core.config.resolve import resolve
from glmtune.core.errors import InputError
from glmtune.web.jobs.job import Job, parsed_object
from glmtune.web.jobs.queue import JobQueue
from glmtune.web.jobs.request import JobRequest, Values
from glmtune.web.runs import Run

Side = Literal["base", "tuned"]


class Turn(BaseModel):
    job: str
    side: Side
    messages: list[dict[str, str]]
    options: Values = {}

    def body(self) -> dict[str, Any]:
        """The request for `serve`. A bad decoding option is refused here, by its flag's name."""
        options = resolve(DecodingOptions, None, self.options)
        decoding = {"temperature": options.temperature, "max_tokens": options.max_new_tokens}
        return {"messages": self.messages, "stream": True, **decoding}


def open_chat(run: Run, weights: str, queue: JobQueue) -> dict[Side, Job]:
    """Start the servers of a run's `weights`, or find them. An adapter shares one with its base model."""
    result = next((each for each in run.overview()["results"] if each["path"] == weights), None)
    if not result:
        raise InputError(f"{weights} is not a result of {run.name}.", "Choose another.")
    wanted: dict[Side, Values] = {"tuned": {result["option"]: weights}}
    wanted["base"] = wanted["tuned"] if result["option"] == "adapter" else {"model": str(run.record.get("model"))}

    def serves(job: Job, options: Values) -> bool:
        return job.request.run == run.name and options.items() <= job.request.options.items()

    for job in queue.chats():
        if not any(serves(job, options) for options in wanted.values()):
            queue.stop(job.id)
    jobs = {}
    for side, options in wanted.items():
        found = next((job for job in queue.chats() if serves(job, options)), None)
        server = {"host": "127.0.0.1", "port": str(_free_port()), "batch_size": "2"}
        jobs[side] = found or queue.submit(JobRequest(command="serve", run=run.name, options=options | server))
    return jobs


async def served_models(job: Job, key: str) -> list[str]:
    """The names that a chat's server answers to: the tuned model first and the base last. Empty while it loads."""
    with suppress(httpx.HTTPError):
        async with _client(job, key) as client:
            response = (await client.get("/models", timeout=5)).raise_for_status()
            return [model["id"] for model in response.json()["data"]]
    return []


async def relay(body: dict[str, Any], side: Side, job: Job, queue: JobQueue) -> AsyncIterator[str]:
    """Yield lines of JSON, each with more `content` or `reasoning_content`, a `finish_reason`, or an `error`."""
    lost = {"error": "The model is no longer loaded.\nSend the message again."}
    if not (models := await served_models(job, queue.chat_key)):
        yield _line(lost)
        return
    body = body | {"model": models[0 if side == "tuned" else -1]}
    try:
        async with (
            _client(job, queue.chat_key) as client,
            client.stream("POST", "/chat/completions", json=body) as reply,
        ):
            async for line in reply.aiter_lines():
                queue.note_use(job)
                event = parsed_object(line.removeprefix("data: "))
                if "error" in event:
                    yield _line({"error": event["error"]["message"]})
                for choice in event.get("choices", []):
                    yield _line(choice["delta"] | {"finish_reason": choice.get("finish_reason")})
    except httpx.HTTPError:
        yield _line(lost)


def _client(job: Job, key: str) -> httpx.AsyncClient:
    address = f"http://127.0.0.1:{int(str(job.request.options['port']))}/v1"
    # The environment's proxy is not for this machine, and plain HTTP needs no certificates, which are slow to load.
    settings: dict[str, Any] = {"trust_env": False, "verify": False, "timeout": None}
    return httpx.AsyncClient(base_url=address, headers={"Authorization": f"Bearer {key}"}, **settings)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _line(value: dict[str, Any]) -> str:
    return json.dumps(value) + "\n"
