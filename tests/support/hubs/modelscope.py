"""A stand-in for ModelScope on loopback, behind the real client. Its routes are those of `modelscope_hub` 0.5."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN = "ms-standin"


class ModelScope(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.private, self.headers, self.downloads = {}, set(), [], []
        self.is_down = False

    def push(self, name, folder=None, revision="master", kind="models", files=None):
        own = {path.name: path.read_bytes() for path in folder.iterdir()} if folder else {}
        more = {path: text.encode() for path, text in (files or {}).items()}
        self.repositories[kind, name, revision] = own | more

    def answer(self, path, query, headers):
        match = re.fullmatch(r"/api/v1/(models|datasets)/([^/]+/[^/]+)/repo(/files|/tree)?", path)
        files = match and self.repositories.get((match[1], match[2], query.get("Revision")))
        if not files:
            return 404, {"Code": 10010205001, "Message": "record not found", "Success": False}
        if match[2] in self.private and headers.get("Authorization") != f"Bearer {TOKEN}":
            return 403, {"Message": "no permission", "Success": False}
        if not match[3]:
            self.downloads.append(query["FilePath"])
            return 200, files[query["FilePath"]]
        listed = [
            {"Path": each, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
            for each, content in files.items()
        ]
        listed += [{"Path": each.partition("/")[0], "Type": "tree", "Size": 0} for each in files if "/" in each]
        size, page = int(query.get("PageSize", len(listed))), int(query.get("PageNumber", 1))
        return 200, {"Code": 200, "Success": True, "Data": {"Files": listed[(page - 1) * size : page * size]}}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(503 if self.server.is_down else 200)
        self.end_headers()

    def do_GET(self):
        assert not self.server.is_down
        self.server.headers.append(self.headers)
        url = urlsplit(self.path)
        status, body = self.server.answer(url.path, dict(parse_qsl(url.query)), self.headers)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def standing_in(monkeypatch, home):
    """Point the client at a stand-in. Any other address is refused before it is looked up, and fails the test."""
    from huggingface_hub import constants

    from glmtune.hubs import connection

    look_up, strays = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **named):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"{host} is not the stand-in")
        return look_up(host, *arguments, **named)

    with ModelScope() as server:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(connection, "_outages", {})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(home / "cache"))
        monkeypatch.setenv("MODELSCOPE_HOME", str(home))
        for name in ("MODELSCOPE_API_TOKEN", "MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "USE_MODELSCOPE_HUB", "USE_HF"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert not strays
