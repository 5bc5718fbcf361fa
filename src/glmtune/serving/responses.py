"""OpenAI's response bodies: whole, or as a stream's chunks."""

import codecs
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glmtune.core.chat.conversation import Call
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.generation.sampling import TokenLogprob
from glmtune.generation.vocabulary import Vocabulary
from glmtune.serving.choice import Choice, Delta, Order

Json = dict[str, Any]


class Completion:
    """Writes one request's response, from its choices' deltas."""

    def __init__(self, model: str, order: Order, choices: Sequence[Choice]) -> None:
        self._order, self._choices = order, choices
        name = f"{'chatcmpl' if order.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._calls_sent = Counter[int]()
        self._offsets = Counter[int]()
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = []
        for index in range(len(self._choices)):
            own = [delta for delta in deltas if delta.index == index]
            parts = ParsedReply.joined(delta.parts for delta in own)
            delta = replace(own[-1], parts=parts, logprobs=[each for delta in own for each in delta.logprobs])
            message = {"role": "assistant", "content": None if parts.calls else ""} | self._message(parts, None)
            choices.append(self._choice(delta, {"message": message}))
        return self._body("chat.completion", choices) | {"usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        indices = range(len(self._choices)) if self._order.is_chat else ()
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._body("chat.completion.chunk", [{"index": index, **opening}]) for index in indices]

    def chunks(self, delta: Delta) -> list[Json]:
        """Return a delta's chunk. The finish reason gets one of its own, as from OpenAI."""
        said = replace(delta, finish_reason=None, closed_early=False)
        steps = [said] if said.logprobs or said.parts != ParsedReply() else []
        steps += [replace(delta, parts=ParsedReply(), logprobs=())] if delta.finish_reason else []
        choices = (self._choice(step, {"delta": self._message(step.parts, step.index)}) for step in steps)
        return [self._body("chat.completion.chunk", [choice]) for choice in choices]

    def usage_chunk(self) -> Json:
        return self._body("chat.completion.chunk", []) | {"usage": self._usage()}

    def _message(self, parts: ParsedReply, streamed_choice: int | None) -> Json:
        calls = list(map(_call, parts.calls))
        if streamed_choice is not None:
            calls = [{"index": at} | call for at, call in enumerate(calls, self._calls_sent[streamed_choice])]
            self._calls_sent[streamed_choice] += len(calls)
        fields = {"content": parts.text, "reasoning_content": parts.reasoning, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _choice(self, delta: Delta, message: Json) -> Json:
        is_chat, logprobs = self._order.is_chat, None
        if self._order.steering.top_logprobs is not None:
            logprobs = self._chat_logprobs(delta.logprobs) if is_chat else self._text_logprobs(delta)
        content = message if is_chat else {"text": delta.parts.text}
        choice = {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return choice | ({"closed_early": True} if delta.closed_early else {})

    def _chat_logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._vocabulary.bytes_of(token)
            return {"token": self._name(token), "logprob": logprob, "bytes": None if data is None else list(data)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]} for token, logprob, top in logprobs
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, delta: Delta) -> Json:
        offsets = []
        for each in delta.logprobs:
            offsets.append(self._offsets[delta.index])
            data = self._vocabulary.bytes_of(each.token) or b""
            self._offsets[delta.index] += len(self._decoders[delta.index].decode(data))
        # The chosen token is always among the alternatives, and of two with one name the likelier stands.
        tops = [sorted({*top, (token, logprob)}, key=lambda pair: pair[1]) for token, logprob, top in delta.logprobs]
        return {
            "tokens": [self._name(each.token) for each in delta.logprobs],
            "token_logprobs": [each.logprob for each in delta.logprobs],
            "top_logprobs": [dict(reversed({self._name(t): value for t, value in top}.items())) for top in tops],
            "text_offset": offsets,
        }

    @property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self._order.template)

    def _name(self, token: int) -> str:
        vocabulary = self._vocabulary
        if (data := vocabulary.bytes_of(token)) is None:
            return (vocabulary.names[token] if token < len(vocabulary) else "") or f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:  # Part of a character, as OpenAI writes it.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _body(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._order.is_chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        asked, answered = len(self._order.prompt), sum(choice.generated_tokens for choice in self._choices)
        return {"prompt_tokens": asked, "completion_tokens": answered, "total_tokens": asked + answered}


def _call(call: Call) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
