"""The HTTP routes of the page. Each is a few lines over the working folder, a run or the job queue."""

import json
import mimetypes
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from glmtune.core.config.options import ALTERNATIVES, COMMANDS
from glmtune.core.errors import GlmtuneError, InputError
from glmtune.data.formats.readers import data_suffixes
from glmtune.web import chat
from glmtune.web.forms import describe_form
from glmtune.web.guard import UPLOAD_ROUTE, Guard
from glmtune.web.jobs.job import Job, Memory
from glmtune.web.jobs.outputs import output_files
from glmtune.web.jobs.queue import JobQueue
from glmtune.web.jobs.request import JobRequest, NeedsConsent, Values
from glmtune.web.refusals import refusals_in
from glmtune.web.runs import all_runs, open_run
from glmtune.web.tables import first_rows
from glmtune.web.uploads import TooLarge, store_upload
from glmtune.web.workspace import Workspace

_STATIC = Path(__file__).with_name("static")
_CHART_LIBRARY = "django/static/chartkick/Chart.bundle.js"
_FORMS = ("train", "eval", "predict", "export", "chat")
_MAX_FILES_LISTED = 500
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
# Anyone may have written a run folder's report, so it gets no script and no access to the page.
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"


class _Json(JSONResponse):
    """JSON in ASCII, since a record may hold a lone surrogate."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False, default=str).encode()


def make_app(workspace: Workspace, queue: JobQueue, token: str, upload_limit: int) -> ASGIApp:
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry often says text/plain, which a browser refuses.
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY, default_response_class=_Json)
    _add_file_routes(app, workspace, upload_limit)
    _add_job_routes(app, workspace, queue)
    _add_run_routes(app, workspace, queue)
    _add_chat_routes(app, workspace, queue)
    app.get("/chart.js")(lambda: FileResponse(str(files("chartkick") / _CHART_LIBRARY)))
    app.mount("/", StaticFiles(directory=_STATIC, html=True))
    for kind in (GlmtuneError, OSError, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    return Guard(app, token)


def _add_file_routes(app: FastAPI, workspace: Workspace, upload_limit: int) -> None:
    @app.get("/api/setup")
    def setup() -> Any:
        return {
            "folder": str(workspace.root),
            "forms": {command: describe_form(COMMANDS[command]) for command in _FORMS},
            "alternatives": ALTERNATIVES,
            "suffixes": data_suffixes(),
            "upload_limit": upload_limit,
            "models": list(map(workspace.name_of, workspace.contents().models)),
        }

    @app.get("/api/files")
    def data_files() -> Any:
        found = workspace.contents()
        paths = sorted(found.files, key=lambda path: not path.is_relative_to(workspace.uploads))
        is_complete = found.is_complete and len(paths) <= _MAX_FILES_LISTED
        return {"files": list(map(workspace.name_of, paths[:_MAX_FILES_LISTED])), "is_complete": is_complete}

    @app.put(UPLOAD_ROUTE)
    async def upload(name: str, request: Request) -> Any:
        if int(request.headers.get("content-length", 0)) > upload_limit:
            raise TooLarge(upload_limit)
        return {"path": workspace.name_of(await store_upload(workspace, name, request.stream(), upload_limit))}

    @app.post("/api/table")
    def table(options: Values) -> Any:
        return first_rows(options, workspace)


def _add_job_routes(app: FastAPI, workspace: Workspace, queue: JobQueue) -> None:
    def shown(job: Job) -> dict[str, Any]:
        described = job.as_json()  # First: the page stops asking once it is finished, so the files must be there then.
        listed = [{"name": name, "bytes": path.stat().st_size} for name, path in output_files(job, workspace).items()]
        return described | {"files": listed}

    @app.post("/api/describe")
    def describe(job: JobRequest) -> Any:
        refusals = []
        try:
            job.model_copy(update={"allows_code": True}).checked(workspace)
        except InputError as error:
            refusals = refusals_in(str(error), job.options)
        return {"yaml": job.yaml_text(), "command_line": job.command_line(), "refusals": refusals}

    @app.post("/api/jobs")
    def submit(job: JobRequest, plan: str | None = None) -> Any:
        if job.command == "serve":
            raise InputError("The page starts a server only for its own chat.", "Run glmtune serve in a terminal.")
        return shown(queue.submit(job, _planned_memory(queue.find(plan), job) if plan else None))

    @app.get("/api/jobs")
    def jobs_of_run(run: str, command: str) -> Any:
        jobs = [job for job in reversed(open_run(run, workspace).jobs) if job.request.command == command]
        return [{"id": job.id, "options": job.request.options} for job in jobs]

    @app.get("/api/job")
    def one_job(job: str) -> Any:
        return shown(queue.find(job))

    @app.post("/api/job/stop")
    def stop_job(job: str) -> None:
        queue.stop(job)

    @app.get("/api/job/download")
    def download(job: str, name: str) -> Response:
        if not (path := output_files(queue.find(job), workspace).get(name)):
            raise InputError(f"{name} is not a file that this job has written.", "Run the job again.")
        return FileResponse(path, filename=path.name, media_type="application/octet-stream")


def _add_run_routes(app: FastAPI, workspace: Workspace, queue: JobQueue) -> None:
    @app.get("/api/runs")
    def runs() -> Any:
        return sorted((run.overview() for run in all_runs(workspace)), key=lambda run: -run["created"])

    @app.get("/api/run")
    def one_run(run: str) -> Any:
        return open_run(run, workspace).details()

    @app.post("/api/run/resume")
    def resume(run: str, allows_code: bool = False) -> None:
        queue.submit(open_run(run, workspace).resuming(allows_code))

    @app.post("/api/run/stop")
    def stop_run(run: str) -> None:
        queue.stop_training(open_run(run, workspace))

    @app.post("/api/run/discard")
    def discard(run: str) -> None:
        open_run(run, workspace).discard()
        workspace.forget_contents()

    @app.get("/report")
    def report(run: str) -> Response:
        page = workspace.inside(open_run(run, workspace).path / "report.html").read_bytes()
        return Response(page, media_type="text/html", headers={"Content-Security-Policy": _REPORT_POLICY})


def _add_chat_routes(app: FastAPI, workspace: Workspace, queue: JobQueue) -> None:
    def server(name: str) -> Job | None:
        return next((job for job in queue.chats() if job.id == name), None)

    @app.post("/api/chat/open")
    def open_chat(run: str, weights: str) -> Any:
        return {side: job.id for side, job in chat.open_chat(open_run(run, workspace), weights, queue).items()}

    @app.get("/api/chat/ready")
    async def is_ready(job: str) -> Any:
        found = server(job)
        return bool(found and await chat.served_models(found, queue.chat_key))

    @app.post("/api/chat")
    def reply(turn: chat.Turn) -> Response:
        if not (job := server(turn.job)):
            raise InputError("The model is no longer loaded.", "Send the message again.")
        return StreamingResponse(chat.relay(turn.body(), turn.side, job, queue), media_type="application/x-ndjson")


def _planned_memory(plan: Job, job: JobRequest) -> Memory | None:
    """What `plan` predicted, if it was for the same options and found that they fit."""
    result = plan.result()
    if plan.request.options != job.options or not result.get("fits"):
        return None
    return Memory(device=result["plan"]["device"], peak_bytes=result["peak_bytes"], usable_bytes=result["usable_bytes"])


def _refusal(request: Request, error: Exception) -> Response:
    body = {"refusals": refusals_in(str(error), {}), "needs_consent": isinstance(error, NeedsConsent)}
    return _Json(body, 413 if isinstance(error, TooLarge) else 400)
