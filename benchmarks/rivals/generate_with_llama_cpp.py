"""Greedy replies from llama.cpp's server, with a slot for each prompt, all in float32.

Run as a script: MODEL PROMPTS.jsonl NEW_TOKENS LLAMA_SERVER MODEL.gguf.
"""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from transformers import AutoTokenizer

HOST = "127.0.0.1"
name, data, new_tokens, program, weights = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in Path(data).read_text().splitlines()]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
with socket.create_server((HOST, 0)) as listener:
    port = listener.getsockname()[1]


def ask(method, path, body=None):
    with closing(HTTPConnection(HOST, port, timeout=1800)) as connection:
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        return json.loads(connection.getresponse().read())


def reply_to(prompt):
    body = {"prompt": prompt, "n_predict": int(new_tokens), "temperature": 0, "top_k": 1, "return_tokens": True}
    return ask("POST", "/completion", body)["tokens"]


def is_ready():
    with suppress(ConnectionError):
        return ask("GET", "/health").get("status") == "ok"
    return False


context = len(prompts) * (max(map(len, prompts)) + int(new_tokens) + 1)
threads = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
flags = (
    f"--host {HOST} --port {port} --offline --no-webui --threads {threads} --threads-http {len(prompts) + 2} "
    f"--parallel {len(prompts)} --ctx-size {context} --cache-type-k f32 --cache-type-v f32 --flash-attn off"
)
with subprocess.Popen([program, "--model", weights, *flags.split()], stdout=sys.stderr) as server:
    try:
        while not is_ready():
            if server.poll() is not None:
                sys.exit("llama-server ended before it was ready.")
            time.sleep(0.1)
        started = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            output = list(pool.map(reply_to, prompts))
        seconds = time.perf_counter() - started
    finally:
        server.terminate()
replies = tokenizer.batch_decode(output, skip_special_tokens=True)
print(json.dumps({"seconds": seconds, "tokens": sum(map(len, output)), "replies": replies}))
