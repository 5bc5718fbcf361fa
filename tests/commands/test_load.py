"""A loaded model answers as the commands do, call after call."""

import json
import re
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import glmtune
from glmtune.generation import generator
from glmtune.generation.generator import Generator
from glmtune.methods.tuned import TunedModel

from support import tiny

ROOT = Path(__file__).resolve().parents[2]
PROMPTS = ["the cat sat", "你好 世界", "why is one red"]


@pytest.fixture
def model(llama):
    with glmtune.load(model=llama, max_new_tokens=4, batch_size=2) as model:
        yield model


@pytest.fixture
def requests(monkeypatch):
    added, add = [], Generator.add
    monkeypatch.setattr(Generator, "add", lambda self, request: added.append(request) or add(self, request))
    return added


def test_it_answers_as_the_commands_do(model, llama, tmp_path, caplog):
    job, frame = {"model": llama, "max_new_tokens": 4}, pd.DataFrame({"prompt": [*PROMPTS, None]})
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": each} for each in [*PROMPTS, None]])
    for options in ({}, {"temperature": 2.0, "seed": 1}, {"num_beams": 2}):
        glmtune.predict(**job, **options, data=file, output=tmp_path / "file.jsonl", overwrite=True)
        expected = [row["prediction"] for row in tiny.read_jsonl(tmp_path / "file.jsonl")]
        assert expected[0] and model.predict(frame, **options) == expected
        assert model.chat(PROMPTS[0], **options) == expected[0]
    result = glmtune.predict(**job, num_beams=2, data=frame)
    assert (result["predictions"], result["examples"], result["failed"]) == (expected, 4, 1)
    assert result["errors"][:3] == [None] * 3 and result["errors"][3].startswith("data[3]: ")
    assert "under 'errors'" in caplog.text and "The data has a column" not in caplog.text
    assert model.predict(file, num_beams=2, output=tmp_path / "loaded.jsonl") == expected
    assert (tmp_path / "loaded.jsonl").read_bytes() == (tmp_path / "file.jsonl").read_bytes()
    with pytest.raises(glmtune.InputError, match="overwrite=True"):
        model.predict(file, output=tmp_path / "loaded.jsonl")


def test_a_dialogue_reuses_the_cache_and_answers_can_be_bound(model, requests):
    messages = [{"role": "user", "content": PROMPTS[0]}]
    messages += [model.chat(messages).message, {"role": "user", "content": PROMPTS[2]}]
    model.chat(messages)
    assert requests[1].cached_tokens >= len(requests[0].prompt)
    assert model.chat("why", label=["one", "two"], max_new_tokens=8) in ("one", "two")
    assert json.loads(model.chat("why", json_schema={"type": "boolean"}, max_new_tokens=9)) in (True, False)


def test_a_tool_loop(template_model, requests, monkeypatch):
    folder = template_model("Qwen3")
    tools = [{"type": "function", "function": {"name": "ferry", "parameters": {"type": "object", "properties": {}}}}]
    messages = [{"role": "user", "content": "When?"}]
    with glmtune.load(model=folder, thinking="off", max_length=1500, max_new_tokens=90, batch_size=1) as model:
        tokenizer, next_logits = transformers.AutoTokenizer.from_pretrained(folder), generator.next_logits
        ids = tokenizer.encode('<tool_call>\n{"name": "ferry", "arguments": {"pier": 2}}\n</tool_call><|im_end|>')

        def scripted(tuned, sequences):
            logits = next_logits(tuned, sequences)
            logits[0, ids[len(sequences[0].ids)]] += 100
            return logits

        monkeypatch.setattr(generator, "next_logits", scripted)
        reply = model.chat(messages, tools=tools)
        assert (reply, reply.tool_calls) == ("", [{"name": "ferry", "arguments": {"pier": 2}}])
        model.chat([*messages, reply.message, {"role": "tool", "content": "09:15"}], tools=tools, max_new_tokens=1)
    assert re.search(r'<tools>.*ferry.*"pier": 2.*09:15', tokenizer.decode(requests[1].prompt.input_ids), re.DOTALL)


@pytest.mark.parametrize("stream_weights", [False, True])
def test_it_is_usable_after_ctrl_c_and_close_frees_it(llama, monkeypatch, stream_weights):
    loaded, load = [], TunedModel.load
    monkeypatch.setattr(TunedModel, "load", lambda self: loaded.append(weakref.ref(self)) or load(self))
    model, passes = glmtune.load(model=llama, max_new_tokens=4, stream_weights=stream_weights), []
    expected = model.chat(PROMPTS[0])

    def interrupt(*_):
        passes.append(None)
        if len(passes) in (1, 4):  # In the prompt, then in the reply.
            raise KeyboardInterrupt

    loaded[-1]().network.layers[-1].register_forward_pre_hook(interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt) as kept:  # A notebook keeps the traceback too.
            model.chat(PROMPTS[0])
    assert model.chat(PROMPTS[0]) == expected
    model.close()
    assert kept.traceback and loaded[-1]() is None
    with pytest.raises(glmtune.InputError, match="has been closed"):
        model.chat("why")


def test_what_a_call_cannot_honour_is_refused(model):
    for prompt, options, message in [
        ("why", {"dtype": "bfloat16"}, "fixed when the model is loaded"),
        ("why", {"temprature": 1}, "Did you mean temperature"),
        ("why", {"output": "a.csv"}, "option of predict"),
        ("why", {"num_beams": 3}, "planned for 2 at most"),
        ("why", {"max_new_tokens": 10**6}, "planned with room for"),
        (" ", {}, "an empty prompt"),
        ([{"prompt": "why"}], {}, "with a role and a content"),
        (PROMPTS, {}, "predict answers many prompts"),
        ([{"role": "assistant", "content": "a"}], {}, "ends with the assistant's"),
    ]:
        with pytest.raises(glmtune.InputError, match=message):
            model.chat(prompt, **options)


@pytest.mark.gpu
def test_close_frees_the_gpu(llama):
    glmtune.chat(model=llama, prompt="why", device="cuda", max_new_tokens=2)  # Libraries keep their workspaces.
    glmtune.load(model=llama, device="cuda").close()
    before = torch.cuda.memory_allocated()
    with glmtune.load(model=llama, device="cuda", dtype="float32", max_new_tokens=4) as model:
        assert model.predict([{"prompt": each} for each in PROMPTS]) == [model.chat(each) for each in PROMPTS]
        held = torch.cuda.memory_allocated()
    assert torch.cuda.memory_allocated() - before < (held - before) / 2


def test_the_examples_in_the_docs_run(llama, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(llama))), names := {})
    assert set(names["new"]["team"]) <= {"billing", "delivery"} and len(names["losses"]) > 1
