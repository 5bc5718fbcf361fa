"""llama.cpp's own tokenizer and Jinja engine give the ids of training, and the Modelfile keeps text as text."""

import json
import re

import gguf
import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions
from glmtune.exporting.chat_template import PromptDefaults
from glmtune.exporting.checks.prompts import compare_ids
from glmtune.exporting.formats.gguf import GgufDescription
from glmtune.exporting.gguf.vocabulary import Vocabulary

from support import tiny
from support.exporting.gguf_exports import Trained, export, messages, prompt_ids

AWKWARD = {"system": 'Say """hi"""\n{{ .X }} {% x %} \\n \\u0041 \x1b\u3000"', "prompt_prefix": 'Q "}} '}


def framing(setup):
    return PromptDefaults(setup.system, setup.prompt_prefix, setup.usage)


def modelfile(**options):
    setup = Setup(ModelOptions(**options))
    return GgufDescription(setup.family, setup.template, framing(setup)).modelfile


def assert_same_prompts(server, setup):
    """For questions, history, white space, tools, reasoning and the thinking switch."""

    def ids(entries, tools, **kwargs):
        kwargs["force_thinking"] = kwargs.get("enable_thinking", False)
        return server.prompt_ids(entries, tools=tools or [], chat_template_kwargs=kwargs)

    same, found = compare_ids("llama.cpp", ids, "", setup.template, framing(setup))
    assert same, found


@pytest.mark.parametrize(
    ("name", "options"), [("GLM-4-0414", {}), ("GLM-4.5", {"thinking": "off"}), ("Llama-3.1", {}), ("Qwen3", {})]
)
def test_published_templates(name, options, template_model, serving, tmp_path):
    options = options | AWKWARD | {"model": template_model(name)}
    assert export(tmp_path, **options)["same_prompt_ids"]
    with serving(tmp_path) as server:
        assert_same_prompts(server, setup := Setup(ModelOptions(**options)))
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    stops = [reader.get_field(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")]
    assert {field.contents() for field in stops if field} == setup.template.stop_ids


@pytest.mark.parametrize("release", ["chatglm2-6b", "chatglm3-6b"])
def test_chatglm_in_its_published_layout(release, shared, serving, tmp_path):
    folder = shared / "reference" / release
    options = AWKWARD | {"model": folder / "model", "adapter": folder / "lora"}
    export(tmp_path, **options)
    trained = Trained(**options)
    with serving(tmp_path) as server:
        assert_same_prompts(server, trained.setup)
        assert trained.difference(server) < 1e-3
    assert ("len $round }}" in (tmp_path / "Modelfile").read_text(encoding="utf-8")) == (release == "chatglm2-6b")


def test_an_earlier_export_whose_template_names_a_token_that_the_tokenizer_lacks(llama, serving, tmp_path):
    options = AWKWARD | {"model": llama, "template": "llamafactory:llama2"}
    glmtune.export(output=tmp_path / "merged", **options)
    assert export(tmp_path / "out", model=tmp_path / "merged")["same_prompt_ids"]
    with serving(tmp_path / "out") as server:
        assert_same_prompts(server, Setup(ModelOptions(**options)))


def test_tools_in_hermes_tags(llama, serving, tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    record = {"messages": turns, "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    glmtune.train(model=llama, data=[record], output=tmp_path / "run", max_steps=1, sample_replies=0)
    result = export(tmp_path / "out", adapter=tmp_path / "run" / "final")
    assert any("Use llama-server for tools" in each for each in result["differences"])
    with serving(tmp_path / "out") as server:
        assert_same_prompts(server, Setup(ModelOptions(adapter=tmp_path / "run" / "final")))


@pytest.mark.parametrize(
    ("model_type", "kind"), [("mistral", transformers.LlamaTokenizer), ("gemma4_text", transformers.GemmaTokenizer)]
)
def test_sentence_piece_vocabularies(model_type, kind, tiny_model, serving, tmp_path):
    merges = [("▁", "▁"), ("a", "t"), ("▁", "c"), ("c", "at"), ("▁c", "at"), ("▁", "cat")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁cat", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = kind(vocab=vocabulary, merges=merges, bos_token="<s>", eos_token="</s>", add_bos_token=True)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(model := tiny_model(model_type))
    export(tmp_path / "out", model=model)
    texts = "cat  at <new>cat 你\n\n cat", " cat", "cat"
    with serving(tmp_path / "out") as server:
        assert server.prompt_ids(messages(*texts)) == prompt_ids(Setup(ModelOptions(model=model)), *texts)


def described(backend):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return Vocabulary(tokenizer, tiny.VOCAB, [2], [], "llama").settings(False)


def test_the_pre_tokenizer_comes_from_the_tokenizer():
    backend, bytes_only = tiny.byte_tokenizer().backend_tokenizer, pre_tokenizers.ByteLevel(False, use_regex=False)
    assert described(backend)["tokenizer.ggml.pre"] == "gpt-2"
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    assert described(backend)["tokenizer.ggml.pre"] == "smollm"
    for steps in ([pre_tokenizers.Split(Regex(r"\w+"), "isolated"), bytes_only], [pre_tokenizers.ByteLevel(True)]):
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        with pytest.raises(glmtune.InputError, match="pre-tokenizers"):
            described(backend)
    backend.normalizer = normalizers.Lowercase()
    with pytest.raises(glmtune.InputError, match="Lowercase"):
        described(backend)
    with pytest.raises(glmtune.InputError, match="WordPiece"):
        described(Tokenizer(models.WordPiece({"[UNK]": 0})))


def test_an_unknown_token_that_llama_cpp_drops_is_reported():
    backend = Tokenizer(models.BPE({"<unk>": 0, "a": 1, "b": 2}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    vocabulary = Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), 3, [2], [], "llama")
    assert vocabulary.as_in_llama_cpp().encode("azb").ids == [1, 2] and "drops it" in vocabulary.differences[0]


def test_the_modelfile_keeps_text_as_text(llama):
    assert 'SYSTEM """Say "hi" {{ .X }}\n"""\nPARAMETER stop "<|im_end|>"' in modelfile(
        model=llama, system='Say "hi" {{ .X }}\n'
    )
    text = modelfile(model=llama, **AWKWARD)
    assert text.startswith("FROM ./model.gguf\n") and text.count('"""') == 2 and text.replace("\n", "").isprintable()
    constants = re.findall(r'\{\{- ("(?:[^"\\]|\\.)*") \}\}', text)
    first = "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{prompt_prefix}".format(**AWKWARD)
    assert first in [json.loads(each.replace("\\U0000", "\\u")) for each in constants]
