"""A real server on a free loopback port, in a thread of the test's process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai

from glmtune.commands.serve import open_server
from glmtune.core.config.options import ServeOptions

KEY = "a-test-key"
LIMITS = {"max_new_tokens": 8, "max_length": 200, "device": "cpu"}
HELLO = {"messages": [{"role": "user", "content": "a cat"}]}


@contextmanager
def running(**options):
    with open_server(ServeOptions(**LIMITS | options, port=0, api_key=KEY)) as server:
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        try:
            until(lambda: server.started)
            with openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0, timeout=30) as server.client:
                yield server
        finally:
            server.should_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def send(server, body, path="/chat/completions", key=KEY):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST" if body is not None else "GET", f"/v1{path}", body, {"Authorization": f"Bearer {key}"})
    return connection


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())
