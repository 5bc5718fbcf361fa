"""`glmtune serve`: a real server on a free loopback port, with OpenAI's client."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

import glmtune
from glmtune.commands.chat import Chat
from glmtune.core.config.options import ChatOptions
from glmtune.generation.generator import Generator
from glmtune.tokenization.plain_text import PlainText

from support import build, tiny
from support.exporting.exports import write_adapter
from support.processes.server import HELLO, KEY, LIMITS, answer, running, send, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client's `completions`.


@pytest.fixture(scope="module")
def adapters(llama, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    job = {"model": llama, "data": data, "max_steps": 1, "device": "cpu", "sample_replies": 0, "system": "Be red."}
    glmtune.train(**job, method="ptuning", prefix_length=4, output=folder / "prefix")
    return {"prefix": folder / "prefix" / "final", "sql": write_adapter(llama, "lora", folder / "lora")}


@pytest.fixture(scope="module")
def server(adapters):
    with running(adapter=[adapters["prefix"], f"sql={adapters['sql']}"], batch_size=6) as server:
        yield server


@pytest.fixture(scope="module")
def alone(llama, adapters):
    """A function that gives what `chat` answers, by model name."""
    models = {name: {"adapter": folder} for name, folder in adapters.items()} | {llama.name: {"model": llama}}
    chats = {name: Chat(ChatOptions(**LIMITS, **model)) for name, model in models.items()}

    def reply(name, *questions):
        chats[name].history.clear()
        return [chats[name].reply(question) for question in questions]

    return reply


def ask(server, model, *texts, stream=False, **settings):
    messages = tiny.chat_record(*texts)["messages"]
    reply = server.client.chat.completions.create(model=model, messages=messages, stream=stream, **settings)
    return (
        "".join(chunk.choices[0].delta.content or "" for chunk in reply) if stream else reply.choices[0].message.content
    )


@pytest.fixture
def gate(monkeypatch):
    """A semaphore that holds the worker before each step."""
    steps, step = threading.Semaphore(0), Generator.step
    monkeypatch.setattr(Generator, "step", lambda generator: steps.acquire(timeout=30) and step(generator))
    yield steps
    steps.release(10_000)


def test_sixteen_clients_each_get_what_chat_gives(server, alone, llama):
    names = [model.id for model in server.client.models.list()]
    assert names == ["prefix", "sql", llama.name]
    jobs = [(names[n % 3], " ".join(tiny.WORDS[n // 3 : n // 3 * 2 + 1]), n % 2 == 0) for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda job: ask(server, *job[:2], stream=job[2]), jobs))
    assert replies == [alone(name, question)[0] for name, question, _ in jobs]
    assert len(set(replies)) > 12


def test_history_sampling_and_stop_strings(server, alone, adapters):
    first, second = alone("sql", "a cat", "why")
    assert ask(server, "sql", "a cat", first, "why") == second
    sampled = glmtune.chat(**LIMITS, adapter=adapters["sql"], prompt="a cat", temperature=1.5, top_p=0.9, seed=7)
    assert ask(server, "sql", "a cat", temperature=1.5, top_p=0.9, seed=7) == sampled["reply"] != first
    assert ask(server, "sql", "a cat", stop=first[3:5], stream=True) == first[: first.index(first[3:5])]


def test_usage_and_finish_reason(server, llama):
    tokens = transformers.AutoTokenizer.from_pretrained(llama).apply_chat_template(
        HELLO["messages"], add_generation_prompt=True
    )["input_ids"]
    asked = {"model": llama.name, "max_completion_tokens": 3, "n": 1, "presence_penalty": 0, "user": "me", **HELLO}
    whole = server.client.chat.completions.create(**asked)
    *chunks, last = server.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert whole.usage == last.usage and not last.choices
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(tokens), 3)
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert chunks[0].choices[0].delta.role == "assistant"


def test_a_completion_continues_the_bare_text(server, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    ids = torch.tensor([tokenizer.encode("the cat <|im_end|> sat", split_special_tokens=True)])
    output = transformers.AutoModelForCausalLM.from_pretrained(llama).generate(ids, max_new_tokens=8)
    wanted = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True).rstrip("\ufffd")
    asked = {"model": llama.name, "prompt": "the cat <|im_end|> sat"}
    assert server.client.completions.create(**asked).choices[0].text == wanted
    assert "".join(chunk.choices[0].text for chunk in server.client.completions.create(**asked, stream=True)) == wanted


@pytest.mark.parametrize("name", ["chatglm-6b", "chatglm3-6b"])
def test_a_bare_text_gets_the_ids_of_the_original_tokenizer(shared, name):
    folder = shared / "reference" / name
    plain = PlainText(build.template_of(folder / "model"))
    for case in json.loads((folder / "expected.json").read_text(encoding="utf-8"))["tokenizer"][:5]:
        assert plain.prompt(case["text"], "test").input_ids.tolist() == case["ids_with_special"]


def test_bad_requests_get_a_4xx_and_the_server_carries_on(server, alone):
    def saying(content, **more):
        return {"messages": [{"role": "user", "content": content, **more}]}

    for status, words, body, *where in [
        (401, "API key", HELLO, "/chat/completions", "wrong"),
        (401, "API key", None, "/models", "é"),
        (404, "The models are prefix, sql", HELLO | {"model": "gpt"}),
        (404, "There are POST", HELLO, "/embeddings"),
        (405, "GET", None),
        (413, "--max-body-size", iter([b" " * 2**19] * 3)),
        (400, "the limit is 200", saying("a cat " * 300) | {"stream": True}),
        (400, "the limit is 200", {"prompt": "a cat " * 300}, "/completions"),
        (400, "send a request for each", {"prompt": ["a", "b"]}, "/completions"),
        *((400, "The body", text) for text in ("", "{", "[]", b"\xff", "[" * 5000, json.dumps(saying("\ud800")))),
        (400, "messages", {}),
        (400, "messages.0.content", saying(None)),
        (400, "type text", saying([{"type": "image_url"}])),
        (400, "messages.0.tool_calls", saying("a", tool_calls=[{}])),
        (400, "The last message", tiny.chat_record("a", "b")),
        (400, "Did you mean temperature", HELLO | {"temprature": 1}),
        *((400, name, HELLO | {name: value}) for name, value in [("n", 33), ("tools", [{}]), ("stop", [""])]),
        *((400, "max_tokens", HELLO | {"max_tokens": value}) for value in (0, "3", True)),
    ]:
        found, reply = answer(send(server, body, *where))
        assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"}), reply
        assert words in reply["error"]["message"]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    status, reply = answer(send(server, saying([{"type": "text", "text": "a cat"}], refusal=None)))
    assert [reply["choices"][0]["message"]["content"]] == alone("prefix", "a cat")


def test_a_failed_step_is_a_500_and_the_server_carries_on(server, alone, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(Generator, "step", fail)
        for stream, kind in ((False, openai.InternalServerError), (True, openai.APIError)):
            with pytest.raises(kind, match="out of memory"):
                ask(server, "sql", "a cat", stream=stream)
    assert [ask(server, "sql", "a cat")] == alone("sql", "a cat")


@pytest.mark.parametrize("stream", [False, True])
def test_generation_stops_when_the_client_disconnects(server, gate, stream):
    connection = send(server, HELLO | {"stream": stream, "min_tokens": 100, "max_tokens": 100})
    until(lambda: server.worker._tasks)
    [task] = server.worker._tasks
    gate.release(3)
    until(lambda: task.tokens == 3)
    connection.close()
    until(lambda: not server.worker._tasks)
    gate.release(1000)
    until(lambda: not server.worker._generator.requests)
    assert answer(send(server, HELLO))[0] == 200
    assert task.tokens <= 4


def test_a_full_queue_gets_429_and_stopping_gets_503(llama, gate):
    with running(model=llama, batch_size=1, max_queue=1) as server:
        accepted = [send(server, HELLO) for _ in range(2)]
        until(lambda: len(server.worker._tasks) == 2)
        with pytest.raises(openai.RateLimitError):
            ask(server, llama.name, "a cat")
        server.should_exit = True
        until(lambda: server.worker._closed)
        gate.release()
        assert [answer(connection)[0] for connection in accepted] == [503, 503]


def test_adapters_share_the_weights_of_a_quantised_base(model_folder, tmp_path):
    trained = {"adapter": write_adapter(model_folder("qwen3"), "dora", tmp_path / "dora"), "quantize": "int8"}
    with running(**trained) as server:
        wanted = glmtune.chat(**LIMITS, **trained, prompt="你好")["reply"]
        assert ask(server, "dora", "你好") == wanted != ask(server, server.names[1], "你好")
        tuned, base = ({t.data_ptr() for t in model.tensors if t.ndim == 2} for model in server.worker._models)
        assert base < tuned


@pytest.mark.gpu
def test_a_gpu_serves_what_a_cpu_answers(adapters, alone):
    with running(adapter=list(adapters.values()), device="cuda", dtype="float32") as server:
        assert [ask(server, "prefix", "a cat"), ask(server, "lora", "a cat")] == [
            *alone("prefix", "a cat"),
            *alone("sql", "a cat"),
        ]


def test_refusals_come_before_the_model_loads(cli, adapters, model_folder, tmp_path):
    other = write_adapter(model_folder("qwen3"), "lora", tmp_path / "other")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (("--adapter", other, "--port", taken.getsockname()[1]), "Choose another --port"),
            (("--adapter", other, "--adapter", adapters["sql"], "--port", 0), "trained on different models"),
            (("--adapter", other, "--adapter", other, "--port", 0), "NAME=FOLDER"),
            (("--adapter", other, "--api-key", ""), "--api-key"),
        ]:
            outcome = cli("serve", *arguments)
            assert outcome.status == 2 and message in outcome.err


def test_the_command_listens_on_loopback_and_ends_cleanly(llama, alone, monkeypatch):
    monkeypatch.setenv("GLMTUNE_API_KEY", KEY)
    command = [sys.executable, "-m", "glmtune", "serve", "--model", llama, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
            client = openai.OpenAI(base_url=url, api_key=KEY)
            reply = client.chat.completions.create(model=llama.name, max_tokens=8, **HELLO)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        finally:
            process.send_signal(signal.SIGTERM)
        out, err = process.communicate(timeout=30)
    assert [reply.choices[0].message.content] == alone(llama.name, "a cat")
    assert (process.returncode, json.loads(out)["replies"]) == (0, 1)
    assert "Traceback" not in err and "a cat" not in err
