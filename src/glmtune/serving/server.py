"""Listen on a socket until told to stop."""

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
from glmtune.serving.served import Served
from glmtune.serving.worker import Worker

log = logging.getLogger(__name__)

_SECONDS_FOR_SLOW_CLIENTS = 5


def reserve(options: ServeOptions) -> socket.socket:
    """Before the model loads, so that a port in use is known at once. Connections are refused until it has."""
    place = f"--host {options.host} --port {options.port}"
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {options.host} is not an address.", "Use one such as 127.0.0.1.") from error
    reserved = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # Otherwise a restart must wait a minute for the port.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except OSError as error:
        reserved.close()
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        remedy = "Choose another --port." if is_port else "Give --host an address of this machine."
        raise InputError(f"{place}: cannot listen there ({error.strerror}).", remedy) from error
    if not options.api_key and not ipaddress.ip_address(address[0]).is_loopback:
        log.warning("Whoever can reach %s can use the model. Set --api-key.", options.host)
    return reserved


class Server(uvicorn.Server):
    def __init__(self, reserved: socket.socket, models: Mapping[str, Served], at_once: int, options: ServeOptions):
        self._reserved, self.names = reserved, list(models)
        host, port = reserved.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self.worker = Worker([served.model for served in models.values()], at_once, options.max_queue)
        config = uvicorn.Config(
            make_app(models, self.worker, options),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_FOR_SLOW_CLIENTS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        try:
            self._reserved.listen()
        except OSError as error:  # Another server reserved the port too, and was ready first.
            raise InputError(f"Cannot listen at {self.url} ({error.strerror}).", "Choose another --port.") from error
        self.run([self._reserved])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.start()
        await super().startup(sockets)
        log.info("Serving %s at %s (Ctrl-C stops it).", ", ".join(self.names), self.url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.worker.close)  # First, or uvicorn would wait for every queued reply.
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal is how a server ends, so it is not raised again afterwards, as uvicorn would."""
        self.force_exit, self.should_exit = self.should_exit, True
