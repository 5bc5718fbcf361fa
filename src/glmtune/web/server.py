"""Start the page's server on the loopback address, and stop it on Ctrl-C."""

import logging
import secrets
import signal
import socket
import threading
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from glmtune.core.config.options import UiOptions
from glmtune.core.errors import InputError
from glmtune.core.system.extras import import_extra
from glmtune.core.system.messages import say
from glmtune.web.workspace import Workspace

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_SHUTDOWN_SECONDS = 2


def run(options: UiOptions, announce: Callable[[str], None] = say) -> dict[str, Any]:
    """Serve the current folder until Ctrl-C. `announce` is given the line with the address."""
    for library in ("fastapi", "httpx", "chartkick"):
        import_extra(library, "ui", "glmtune ui")
    uvicorn = import_extra("uvicorn", "ui", "glmtune ui")
    from glmtune.web.app import make_app
    from glmtune.web.jobs.queue import JobQueue

    workspace, token = Workspace(Path.cwd()), secrets.token_urlsafe(32)
    with _only_server(workspace), _listen(options.port) as listener, _quiet_checks(), JobQueue(workspace) as queue:
        address = f"http://{_HOST}:{listener.getsockname()[1]}/"
        config = uvicorn.Config(
            make_app(workspace, queue, token, options.max_upload_size),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        log.info("The working folder is %s. Ctrl-C stops the page, and its jobs go on.", workspace.root)
        announce(f"Open {address}?token={token}")
        if options.browser:  # A terminal's browser would block.
            threading.Thread(target=webbrowser.open, args=[f"{address}?token={token}"], daemon=True).start()
        server = uvicorn.Server(config)
        # A signal is a server's normal end. uvicorn would raise it again, before the chats' models are freed.
        server.handle_exit = lambda *_: setattr(server, "should_exit", True)
        with _stopping_on_hang_up(server.handle_exit):
            server.run([listener])
    return {"url": address, "folder": str(workspace.root)}


@contextmanager
def _only_server(workspace: Workspace) -> Iterator[None]:
    """Lock the working folder, since two servers would both start a waiting job."""
    try:
        workspace.scratch.mkdir(exist_ok=True)
        (workspace.scratch / ".gitignore").write_text("*\n")
        lock = FileLock(workspace.scratch / "lock")
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"Another glmtune ui is serving {workspace.root}.", "Open the address that it printed, or stop it."
        ) from error
    except OSError as error:
        raise InputError(
            f"{workspace.root} cannot be written: {error.strerror}.", "Start glmtune ui in a folder of your own."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _stopping_on_hang_up(stop: Callable[..., None]) -> Iterator[None]:
    """Take a closed terminal for Ctrl-C. Under nohup it stays ignored."""
    hang_up = getattr(signal, "SIGHUP", None) if threading.current_thread() is threading.main_thread() else None
    if not hang_up or signal.getsignal(hang_up) is not signal.SIG_DFL:
        yield
        return
    signal.signal(hang_up, stop)
    try:
        yield
    finally:
        signal.signal(hang_up, signal.SIG_DFL)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(f"--port {port} is in use, or is not allowed.", "Choose another, or 0 for any.") from error


@contextmanager
def _quiet_checks() -> Iterator[None]:
    """Silence the notes of checking options, which happens at each keystroke. A job's own log has them."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("glmtune.core", "glmtune.data"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
