"""conda-forge's llama.cpp: install it once, and ask its server about a GGUF file. A benchmark uses this too."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock

PACKAGE = "llama.cpp=9222=cpu*"
_FLOAT32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Unavailable(Exception):
    pass


def install():
    """Return the path of llama-server."""
    folder = platformdirs.user_cache_path("glmtune-tests", ensure_exists=True) / "llama.cpp-9222"
    with FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            if not shutil.which("micromamba"):
                raise Unavailable("needs micromamba, to install llama.cpp")
            shutil.rmtree(folder, ignore_errors=True)
            command = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder, "-c", "conda-forge", PACKAGE]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise Unavailable(f"micromamba could not install {PACKAGE}: {done.stderr.strip()[-200:]}")
            (folder / "installed").touch()
    return next(path for path in folder.glob("**/bin/llama-server*") if path.stem == "llama-server")


class Server:
    def __init__(self, port):
        self._address = f"http://127.0.0.1:{port}"

    def ask(self, route, **body):
        request = urllib.request.Request(self._address + route, json.dumps(body).encode() if body else None)
        try:
            with _DIRECT.open(request, timeout=300) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from error

    def ids(self, text, add_special=False):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def prompt_ids(self, messages, **request):
        """The ids that /v1/chat/completions would run."""
        return self.ids(self.ask("/apply-template", messages=messages, **request)["prompt"], add_special=True)

    def reply(self, messages, count, **request):
        completion = self.ask("/v1/chat/completions", messages=messages, max_tokens=count, temperature=0, **request)
        return completion["choices"][0]["message"]["content"]

    def logprobs(self, ids, count):
        """The `count` likeliest next tokens, and their log-probabilities."""
        # The server fails on a token that is not UTF-8. The grammar prevents that, and leaves these figures alone.
        first = {"n_predict": 1, "n_probs": count, "temperature": 0, "grammar": 'root ::= "a"'}
        top = self.ask("/completion", prompt=ids, **first)["completion_probabilities"][0]["top_logprobs"]
        return [each["id"] for each in top], torch.tensor([each["logprob"] for each in top])


@contextmanager
def serving(program, model, context=1024):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", port, "--ctx-size", context, "--parallel", 1, "--threads", 1]
    options += ["--threads-http", 1, "--no-warmup", "--fit", "off", "--cache-ram", 0, "--offline", *_FLOAT32]
    with tempfile.TemporaryFile() as log:
        command, quiet = [program, "--model", Path(model), *map(str, options)], {"GGML_NO_BACKTRACE": "1"}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | quiet)
        try:
            server = Server(port)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise AssertionError(
                        f"llama.cpp cannot load {model}:\n{log.read().decode(errors='replace')[-1500:]}"
                    )
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            process.wait()


def _is_ready(server):
    try:
        return server.ask("/health")
    except OSError:
        return False
