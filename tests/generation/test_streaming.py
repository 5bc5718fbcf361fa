"""Streamed replies, their detokenization, and the terminal chat."""

import io
import itertools
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import glmtune
from glmtune.core.config.options import DecodingOptions
from glmtune.generation import generator
from glmtune.generation.decoding import generate
from glmtune.generation.streaming import Stream
from glmtune.tokenization.replies import ReplyStream
from glmtune.tokenization.text_stream import TextStream

from support import build, tiny


def deltas_of(model, streams):
    pieces = {stream: [] for stream in streams}
    batch = generator.Generator([model], 4096, len(streams))
    with model.evaluating():
        for waiting in itertools.chain(streams, itertools.repeat(None)):  # Each joins a step after the one before.
            if waiting:
                batch.add(waiting)
            if not (live := list(batch.requests)):
                break
            batch.step()
            for stream in live:
                pieces[stream].append(stream.delta)
    return list(pieces.values())


def say(monkeypatch, template, ids):
    """Make any model generate `ids`, and then stop."""

    def next_logits(model, continuations):
        tokens = [[*ids, min(template.stop_ids)][len(each.ids)] for each in continuations]
        return torch.nn.functional.one_hot(torch.tensor(tokens), 512).float()

    monkeypatch.setattr(generator, "next_logits", next_logits)


def template_with(tokenizer, tmp_path):
    return build.template_of(tiny.write_causal(tmp_path, "llama", tokenizer))


def byte_fallback_tokenizer(template=tiny.CHATML):
    """Build a tokenizer like Llama 2's, in which one bad byte corrupts its whole run of bytes."""
    pieces = ["▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.add_special_tokens(tiny.SPECIAL)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )


@pytest.mark.parametrize("family", ["llama", "chatglm"])
@pytest.mark.parametrize(
    "controls", [{}, {"temperature": 0.9, "top_k": 20, "repetition_penalty": 1.3}, {"num_beams": 2}]
)
def test_streams_that_join_a_batch_give_what_generate_gives_alone(model_folder, family, controls):
    folder, options = model_folder(family), DecodingOptions(max_new_tokens=10, **controls)
    model, template = build.tuned(folder, "ptuning"), build.template_of(folder)
    prompts = [template.prompt(build.conversation(text)) for text in ("a cat", "你好 世界", "why is the tree red")]
    streams = [Stream(template, prompt, options, None, number) for number, prompt in enumerate(prompts)]
    for number, pieces in enumerate(deltas_of(model, streams)):
        [reply] = generate(model, template, [prompts[number]], options, None, number)
        whole = template.reply_text(reply.ids)
        assert "".join(pieces) == streams[number].text == (whole if reply.stopped else whole.rstrip("\ufffd"))
        assert (streams[number].stopped, streams[number].tokens) == (reply.stopped, len(reply.ids) + reply.stopped)


@pytest.mark.parametrize("kind", ["byte level", "byte fallback", "sentencepiece", "header"])
def test_stable_text_is_never_retracted(model_folder, kind, tmp_path):
    with_header = tiny.CHATML.replace("+ m.content", "+ ('\\n> ' if m.role == 'assistant' else '') + m.content")
    if kind == "sentencepiece":
        template = build.template_of(model_folder("chatglm"))
    else:
        tokenizer = byte_fallback_tokenizer() if kind == "byte fallback" else tiny.byte_tokenizer()
        tokenizer.chat_template = with_header if kind == "header" else tiny.CHATML
        template = template_with(tokenizer, tmp_path)
    rng = random.Random(0)

    def encoded(text):
        return build.targets_of(template.encode(build.conversation("a", text)))[:-1]

    def streamed(ids, stopped):
        stream = ReplyStream(template, False, inline=True)
        return "".join(stream.push([token]).text for token in ids) + stream.finish(stopped).text

    clean = encoded("你🙂好 é\n龘b cat")
    runs = [clean, encoded("<"), encoded("n")[-1:], encoded(">")[-1:], *([token] for token in range(400))]
    for ids in [
        clean,
        *([t for run in rng.choices(runs, [60] * 4 + [1] * 400, k=12) for t in run] for _ in range(40)),
    ]:
        text = TextStream(template)
        assert "".join(text.push([token]) for token in ids) + text.finish() == template.decode(ids)
        assert streamed(ids, True) == template.reply_text(ids)
    assert ReplyStream(template, False).push(clean).text.startswith("你🙂好 é\n龘")
    cut = [streamed(clean[:length], False) for length in range(len(clean) + 1)]
    assert not any("\ufffd" in text for text in cut) and {"你", "你🙂"} <= set(cut)


def test_a_tag_that_the_prompt_opened_comes_first(llama, tmp_path, monkeypatch):
    template = template_with(
        tiny.byte_tokenizer(tiny.CHATML.replace("assistant\\n' }}", "assistant\\n<think>' }}")), tmp_path
    )
    ids = template.tokenizer.encode("why</think>red")
    say(monkeypatch, template, ids)
    stream = Stream(template, template.prompt(build.conversation("a")), DecodingOptions(), None)
    [pieces] = deltas_of(build.tuned(llama), [stream])
    assert (
        pieces[0].startswith("<think>w")
        and "".join(pieces) == template.reply_text(ids, True) == "<think>why</think>red"
    )


class Terminal(io.StringIO):
    """Keeps what was on the screen at each flush."""

    def __init__(self):
        super().__init__()
        self.screens = []

    def flush(self):
        self.screens.append(self.getvalue())


def test_the_terminal_shows_whole_characters_as_they_come(cli, llama, monkeypatch):
    template, terminal = build.template_of(llama), Terminal()
    say(monkeypatch, template, template.tokenizer.encode("龘\x1b🙂龘"))
    monkeypatch.setattr("sys.stdout", terminal)
    assert "cut off after 10 tokens" in cli("chat", "--model", llama, "--prompt", "a", "--max-new-tokens", 10).err
    assert list(dict.fromkeys(filter(None, terminal.screens))) == ["龘", "龘\\x1b", "龘\\x1b🙂", "龘\\x1b🙂\n"]


def test_the_terminal_keeps_history_until_cleared_and_forgets_an_interrupted_turn(cli, llama, monkeypatch):
    asked, typed = [], io.StringIO("a cat\n\nstop\nthe dog\n/clear\nthe dog\n/exit\nnever\n")
    template, next_logits = build.template_of(llama), generator.next_logits

    prompts, add = [], generator.Generator.add

    def added(self, request):
        prompts.append(request.prompt)
        add(self, request)

    def watched(model, continuations):
        if not continuations[0].ids:
            asked.append(template.decode(prompts[-1].input_ids.tolist()))
        elif "stop" in asked[-1]:
            raise KeyboardInterrupt
        return next_logits(model, continuations)

    first = glmtune.chat(model=llama, prompt="a cat", max_new_tokens=6)["reply"]
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    monkeypatch.setattr(generator, "next_logits", watched)
    monkeypatch.setattr(generator.Generator, "add", added)
    assert cli("chat", "--model", llama, "--max-new-tokens", 6).status == 0
    assert asked[2:] == [f"user\na cat\nassistant\n{first}\nuser\nthe dog\nassistant\n", "user\nthe dog\nassistant\n"]
