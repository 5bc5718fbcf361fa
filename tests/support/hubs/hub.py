"""A stand-in for the hub, behind the real client. It opens no socket."""

import hashlib
import re
from contextlib import contextmanager
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

httpx = getattr(_http, "httpx2", None) or _http.httpx
TOKEN = "hf_standin"


class Hub:
    def __init__(self):
        self.commits, self.refs, self.gated, self.requests = {}, {}, set(), []

    def push(self, name, folder, *refs, **more_files):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | more_files
        commit = hashlib.sha1(repr([name, sorted(files.items())]).encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= {(name, ref): commit for ref in ("main", commit, *refs)}
        return commit

    def answer(self, request):
        self.requests.append(path := unquote(request.url.path))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match or (match[1], "main") not in self.refs:
            return httpx.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        name, kind, ref, file = match.groups()
        if not (commit := self.refs.get((name, ref or "main"))):
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        oids = {each: hashlib.sha1(content).hexdigest() for each, content in files.items()}
        if kind == "tree":
            listed = [{"type": "file", "path": each, "size": len(files[each]), "oid": oids[each]} for each in files]
            return httpx.Response(200, json=listed)
        if kind != "resolve":
            return httpx.Response(200, json={"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]})
        if name in self.gated and request.headers.get("authorization") != f"Bearer {TOKEN}":
            return httpx.Response(401, headers={"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{oids[file]}"', "Content-Length": str(len(files[file]))}
        return httpx.Response(200, headers=headers, content=b"" if request.method == "HEAD" else files[file])


@contextmanager
def standing_in(monkeypatch, cache):
    hub, before = Hub(), _http._GLOBAL_CLIENT_FACTORY
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    try:
        yield hub
    finally:
        huggingface_hub.set_client_factory(before)
