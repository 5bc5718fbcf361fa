"""`--template llamafactory:NAME`: which format is used, and what is said about it."""

import pytest

import glmtune
from glmtune import InputError
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions

from support import runs, tiny

CHAT = tiny.chat_record("why", "a cat", "how", "red")
TURNS = "".join(
    f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n[{reply}<|im_end|>]\n"
    for asked, reply in (("why", "a cat"), ("how", "red"))
).removesuffix("\n")
QWEN = "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"


def shown(model, name, record=CHAT, **options):
    """The template in use, and the last example's text with its targets in brackets."""
    options |= {"model": model, "template": f"llamafactory:{name}"}
    spans = glmtune.inspect(data=[record], **options)["rows"][-1]["spans"]
    used = Setup(ModelOptions(**options)).template.name
    return used, "".join(f"[{each['text']}]" if each["target"] else each["text"] for each in spans)


@pytest.mark.parametrize(
    ("model", "name", "options", "is_own", "text"),
    [
        ("Qwen2.5", "qwen", {}, True, QWEN + TURNS),
        ("Qwen2.5", "qwen", {"system": ""}, False, TURNS),
        ("Qwen2.5", "qwen3_nothink", {}, False, TURNS),
        ("Qwen3", "qwen3_nothink", {}, False, TURNS),
    ],
)
def test_the_models_template_is_kept_only_if_it_writes_alike(template_model, model, name, options, is_own, text):
    used = "tokenizer" if is_own else f"llamafactory:{name}"
    assert shown(template_model(model), name, **options) == (used, text)


def test_a_reasoning_name_keeps_the_models_switch(template_model):
    block = "<think>\n\n</think>\n\n"
    for thinking, end in (("on", f"[{block}red<|im_end|>]"), ("off", f"{block}[red<|im_end|>]")):
        used, text = shown(template_model("Qwen3"), "qwen3", thinking=thinking)
        assert (used, text.rpartition("assistant\n")[2]) == ("tokenizer", end)


def test_a_base_model_gets_the_named_format_and_its_result_remembers_it(model_folder, tmp_path, caplog):
    base = model_folder("gpt2")
    assert shown(base, "chatml") == ("llamafactory:chatml", TURNS)
    end = "<|endoftext|>"
    assert (
        shown(base, "default")[1] == f"Human: why{end}\nAssistant:[a cat{end}]\nHuman: how{end}\nAssistant:[red{end}]"
    )
    options = {"model": base, "data": [CHAT], "max_length": 64}
    glmtune.train(**options, template="llamafactory:default", output=tmp_path, max_steps=1, learning_rate=0)
    caplog.clear()
    assert glmtune.evaluate(**options, adapter=tmp_path / "final")["loss"] == pytest.approx(runs.losses(tmp_path)[0])
    assert "trained with" not in caplog.text


@pytest.mark.parametrize(("model", "used"), [("llama", "tokenizer"), ("gpt2", "plain"), ("chatglm", "chatglm")])
def test_a_name_for_another_model_is_not_used_and_that_is_said(model_folder, caplog, model, used):
    assert shown(model_folder(model), "llama3")[0] == used
    assert {each.levelname for each in caplog.records if "The template llama3" in each.message} == {"WARNING"}


def test_an_unknown_name_is_refused(llama):
    with pytest.raises(InputError, match="Did you mean llamafactory:qwen3"):
        shown(llama, "qwen3x")
