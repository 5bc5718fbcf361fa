"""Admit only requests that have the token and come from the page itself, and restrict what a response may load."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_ROUTE = "/api/uploads"
_MAX_BODY_BYTES = 2**20
# Any port, because an SSH tunnel may have another than the server's.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NO_TOKEN = (
    "Open the whole address that `glmtune ui` printed, with its token. It changes at each start.\n"
    "请打开 glmtune ui 在终端里输出的完整地址（含 token）。每次启动后地址都会变化。\n"
)


class Guard:
    """ASGI middleware. The token in the printed address is exchanged for a cookie, as in Jupyter."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        cookie = f"glmtune-{scope['server'][1]}"  # A browser shares cookies between ports.
        logs_in = self._is_token(request.query_params.get("token", ""))
        has_token = logs_in or self._is_token(request.cookies.get(cookie, ""))
        refusal = _refusal(request, has_token)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if logs_in and not refusal:
                    headers.append("Set-Cookie", f"{cookie}={self._token}; Path=/; HttpOnly; SameSite=Strict")
            await send(message)

        await (refusal or self._app)(scope, receive, send_with_headers)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self._token.encode())


def _refusal(request: HTTPConnection, has_token: bool) -> PlainTextResponse | None:
    headers, path = request.headers, request.scope["path"]
    host = headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):
        return PlainTextResponse("This page answers only at 127.0.0.1 or localhost.\n", 403)
    # A link may lead to the page. No other site, nor another port of this machine, may reach anything behind it.
    is_from_elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and path != "/"
    if is_from_elsewhere or headers.get("origin", f"http://{host}") != f"http://{host}":
        return PlainTextResponse("Requests from another site are refused.\n", 403)
    if not has_token:
        return PlainTextResponse(_NO_TOKEN, 401)
    is_too_large = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES
    if is_too_large and path != UPLOAD_ROUTE:
        return PlainTextResponse("The request is over 1 MiB, or does not state its length.\n", 413)
    return None
