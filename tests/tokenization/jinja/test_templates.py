import functools
import json
from datetime import date

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

import glmtune
from glmtune.core.errors import BadRecord

from support import build, tiny
from support.build import conversation, targets_of

# Each imitates one habit of published templates.
ROLE_ENDS_REPLY = (
    "{% for m in messages %}<|{{ m.role }}|>\n\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TRIMS = tiny.CHATML.replace("m.content", "(m.content | trim)")
THINKS_IN_THE_LAST_REPLY = tiny.CHATML.replace(
    "m.content", "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content"
)
OPENS_THE_REPLY = tiny.CHATML.replace("assistant\\n", "assistant\\n<think>")
NO_END_TOKEN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + tiny.CHATML
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture
def make(tmp_path):
    def write(tokenizer, stops=None, **options):
        tokenizer = (
            tokenizer if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) else tiny.byte_tokenizer(tokenizer)
        )
        tiny.causal_config("llama").save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        if stops:
            ids = tokenizer.convert_tokens_to_ids(stops)
            (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
        return build.template_of(tmp_path, **options)

    return write


def stock_ids(template, dialogue, prompt=False):
    messages = [{"role": message.role, "content": message.content} for message in dialogue.messages]
    return template.tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)


def learnt_text(template, dialogue):
    return template.decode(targets_of(template.encode(dialogue)), show_special=True)


def test_ids_are_the_stock_ones_up_to_the_terminator(llama):
    template, dialogue = build.template_of(llama), conversation("a cat", "the mat", "why", "你好", system="one")
    assert template.encode(dialogue).input_ids.tolist() == stock_ids(template, dialogue)[:-1]
    assert template.prompt(dialogue.before(-1)).input_ids.tolist() == stock_ids(template, dialogue.before(-1), True)


def test_every_reply_and_its_terminator_are_targets_though_pad_is_eos(llama):
    template = build.template_of(llama)
    assert template.tokenizer.pad_token_id == template.tokenizer.eos_token_id
    assert learnt_text(template, conversation("a", "the mat", "b", "你好")) == "the mat<|im_end|>你好<|im_end|>"
    assert learnt_text(template, conversation("a", "the mat", "b", "你好", trained="last")) == "你好<|im_end|>"


@settings(max_examples=150)
@given(
    st.lists(
        st.lists(
            st.sampled_from([*tiny.SPECIAL, "<|", "|>", "\n", " ", "a", "😀", "\ue000", "{{ x }}"]), min_size=1
        ).map("".join),
        min_size=2,
        max_size=2,
    )
)
def test_special_text_stays_text_and_the_prompt_is_generations(llama, texts):
    template, dialogue = cached_template(llama), conversation(*texts)
    example = template.encode(dialogue)
    ids, prompt = example.input_ids.tolist(), template.prompt(dialogue.before(-1)).input_ids.tolist()
    assert [token for token in ids if token < len(tiny.SPECIAL)] == [1, 2, 1, 2]
    assert ids == prompt + targets_of(example)
    as_text = template.tokenizer("user\n" + texts[0], split_special_tokens=True).input_ids
    assert prompt[1 : prompt.index(2)] == as_text
    assert template.decode(targets_of(example)) == texts[1]


cached_template = functools.cache(build.template_of)


def test_special_text_stays_text_in_chatglm(model_folder):
    template = build.template_of(model_folder("chatglm"))
    text = "a <sop> [gMASK] [MASK] <eop>"
    example = template.encode(conversation(text, text))
    assert template.decode(example.input_ids.tolist()[: example.bidirectional]) == text
    assert template.decode(targets_of(example)) == text
    assert example.bidirectional == len(template.split_text(text)) + 1


def test_the_next_role_ends_a_reply_as_in_glm4(make):
    template = make(ROLE_ENDS_REPLY, stops=["<|im_end|>", "<|user|>"])
    dialogue = conversation("a", "cat", "b", "dog")
    assert template.is_one_sequence(dialogue)
    assert learnt_text(template, dialogue) == "\n\ncat<|user|>\n\ndog<|user|>"


def test_a_template_with_no_end_token_gets_eos(make):
    assert learnt_text(make(NO_END_TOKEN), conversation("a", "cat")) == " cat<|im_end|>"


def test_the_terminator_stops_generation_even_if_undeclared(make):
    template = make(tiny.byte_tokenizer(eos="<|endoftext|>"), stops=["<|endoftext|>"])
    assert template.stop_ids == {0, 2}
    assert learnt_text(template, conversation("a", "cat")) == "cat<|im_end|>"


def test_a_trimming_template_is_obeyed(make):
    assert learnt_text(make(TRIMS), conversation("a", "  cat\n")) == "cat<|im_end|>"


def test_reasoning_that_a_template_removes_is_still_learnt(make):
    template = make(tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    assert learnt_text(template, conversation("a", "<think>why</think>cat")) == "<think>why</think>cat<|im_end|>"


def test_reasoning_that_was_cut_short_gets_no_second_block(make):
    empty = "('<think>\\n</think>' if m.role == 'assistant' and '</think>' not in m.content else '') + m.content"
    template = make(tiny.CHATML.replace("m.content", empty))
    assert learnt_text(template, conversation("a", "cat")) == "<think>\n</think>cat<|im_end|>"
    assert learnt_text(template, conversation("a", "<think>\nwhy")) == "<think>why\n</think><|im_end|>"


def test_a_template_that_moves_the_system_prompt_still_writes_the_reply(make):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last and not loop.first }}"
        " {{ m.content }}]"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    assert learnt_text(make(source), conversation("a", "cat\n", system="red")) == " cat<|im_end|>"


def test_a_reply_that_the_prompt_opens_is_not_opened_twice(make):
    template = make(OPENS_THE_REPLY)
    assert learnt_text(template, conversation("a", "<think>one</think>cat")) == "one</think>cat<|im_end|>"
    *reply, _ = targets_of(template.encode(conversation("a", "<think>one</think>cat")))
    assert template.reply_text(reply, opened=True) == "<think>one</think>cat"


def test_a_template_that_rewrites_history_gives_an_example_for_each_reply(make, tmp_path):
    make(THINKS_IN_THE_LAST_REPLY)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [tiny.chat_record("a", "cat", "b", "dog")])
    rows = glmtune.inspect(model=tmp_path, data=data)["rows"]
    learnt = [[span["text"] for span in row["spans"] if span["target"]] for row in rows]
    assert learnt == [["<think></think>cat<|im_end|>"], ["<think></think>dog<|im_end|>"]]
    assert "assistant\ncat<|im_end|>" in rows[1]["spans"][0]["text"]


def test_chatglm_gives_an_example_for_each_reply(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [tiny.chat_record("a", "cat", "why", "dog", system="one")])
    rows = glmtune.inspect(model=model_folder("chatglm"), data=data)["rows"]
    assert [[span["text"] for span in row["spans"]] for row in rows] == [
        ["one\na[gMASK]<sop>", "cat<eop>"],
        ["one\n[Round 0]\n问:a\n答:cat\n[Round 1]\n问:why\n答:[gMASK]<sop>", "dog<eop>"],
    ]


def test_what_a_template_refuses_is_a_bad_record(make, tmp_path):
    make(NO_SYSTEM)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [tiny.chat_record("a", "b"), tiny.chat_record("a", "b", system="c")])
    with pytest.raises(glmtune.InputError, match=r"d\.jsonl:2: .*no system role"):
        glmtune.inspect(model=tmp_path, data=data)
    with pytest.raises(glmtune.InputError, match=r"--system: .*no system role"):
        glmtune.inspect(model=tmp_path, data=data, system="a")


def test_a_system_prompt_is_never_left_out_silently(make):
    template = make(tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"))
    assert learnt_text(template, conversation("a", "cat")) == "cat<|im_end|>"
    with pytest.raises(BadRecord, match="leave out its system prompt"):
        template.encode(conversation("a", "cat", system="red"))


def test_a_role_mark_that_is_not_flagged_special_stays_text_too(make):
    tokenizer = tiny.byte_tokenizer(tiny.CHATML.replace("<|im_start|>", "<role>"))
    tokenizer.add_tokens(["<role>", "<think>"])
    role, think = tokenizer.convert_tokens_to_ids(["<role>", "<think>"])
    ids = make(tokenizer).encode(conversation("<role>", "<think>")).input_ids.tolist()
    assert (ids.count(role), ids.count(think)) == (2, 1)


def test_the_date_in_a_prompt_is_the_runs(make):
    template = make("{{ strftime_now('%Y-%m-%d') }}" + tiny.CHATML, today=date(2001, 2, 3))
    assert template.decode(template.prompt(conversation("a")).input_ids.tolist()).startswith("2001-02-03")


def test_a_model_with_no_template_gets_the_plain_one(model_folder):
    template = build.template_of(model_folder("gpt2"))
    dialogue = conversation("a", "cat", "b", "dog", system="one")
    assert template.decode(template.encode(dialogue).input_ids.tolist(), show_special=True) == (
        "System:\none\n\nUser:\na\n\nAssistant:\ncat<|endoftext|>\nUser:\nb\n\nAssistant:\ndog<|endoftext|>"
    )
    assert learnt_text(template, dialogue) == "cat<|endoftext|>dog<|endoftext|>"


@pytest.mark.parametrize("style", ["marks the start", "marks every stretch", "strips"])
def test_sentencepiece_style_tokenizers_keep_their_ids(make, style):
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁cat", "▁dog", *"[]/<>INSTabcdgost"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.decoder = decoders.Metaspace()
    if style == "marks every stretch":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    end = AddedToken("</s>", lstrip=style == "strips", rstrip=style == "strips", normalized=False, special=True)
    template = make(
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token=end, chat_template=INST
        )
    )
    dialogue = conversation("a", "cat", "b", "dog")
    example = template.encode(dialogue)
    assert example.input_ids.tolist() == stock_ids(template, dialogue)
    assert [pieces[token] for token in targets_of(example) if token != 3] == ["▁cat", "</s>", "▁dog", "</s>"]
    assert template.encode(conversation("a</s>b", "cat")).input_ids.tolist().count(2) == 1
