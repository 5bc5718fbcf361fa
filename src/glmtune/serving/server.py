"""The uvicorn server: its socket, startup and shutdown."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Mapping
from types import FrameType

import uvicorn

from glmtune.core.config.options import ServeOptions
from glmtune.core.errors import InputError
from glmtune.serving.app import make_app
from glmtune.serving.served_model import ServedModel
from glmtune.serving.worker import Worker

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5


def bind(options: ServeOptions) -> socket.socket:
    """Bind the port without listening yet, so that a port in use is reported before the model loads."""
    place = f"--host {options.host} --port {options.port}"
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {options.host} is not an address.", "Use one such as 127.0.0.1.") from error
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # Otherwise a restart must wait a minute for the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        remedy = "Choose another --port." if is_port else "Give --host an address of this machine."
        raise InputError(f"{place}: cannot listen there ({error.strerror}).", remedy) from error
    if not options.api_key and not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("Anyone who can reach %s can use the model. Set --api-key.", options.host)
    return listener


class Server(uvicorn.Server):
    def __init__(
        self, listener: socket.socket, models: Mapping[str, ServedModel], cache_tokens: int, options: ServeOptions
    ):
        self._listener, self.names = listener, list(models)
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self.worker = Worker([served.model for served in models.values()], cache_tokens, options.max_queue)
        config = uvicorn.Config(
            make_app(models, self.worker, options),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        try:
            self._listener.listen()
        except OSError as error:  # Another server bound the port too, and was ready first.
            raise InputError(f"Cannot listen at {self.url} ({error.strerror}).", "Choose another --port.") from error
        self.run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.start()
        await super().startup(sockets)
        log.info("Serving %s at %s (Ctrl-C stops it).", ", ".join(self.names), self.url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.worker.close)  # First, or uvicorn would wait for every queued reply.
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stop on a signal. That is a server's normal end, so unlike uvicorn, do not raise it again."""
        self.force_exit, self.should_exit = self.should_exit, True
