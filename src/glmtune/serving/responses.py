"""OpenAI's response bodies: whole, or as a stream's chunks."""

import secrets
import time
from typing import Any

from glmtune.generation.streaming import Stream

Json = dict[str, Any]


class Completion:
    def __init__(self, model: str, stream: Stream, is_chat: bool) -> None:
        self._stream, self._is_chat = stream, is_chat
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        text = self._stream.text
        content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        return self._body("chat.completion", [self._choice(content, is_last=True)]) | {"usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})] if self._is_chat else []

    def chunk(self, text: str) -> Json:
        return self._chunk({"content": text})

    def last_chunks(self, with_usage: bool) -> list[Json]:
        usage = self._body("chat.completion.chunk", []) | {"usage": self._usage()}
        return [self._chunk({}, is_last=True), *([usage] if with_usage else [])]

    def _chunk(self, delta: Json, is_last: bool = False) -> Json:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._body("chat.completion.chunk", [self._choice(content, is_last)])

    def _choice(self, content: Json, is_last: bool) -> Json:
        reason = "stop" if self._stream.stopped else "length"
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason if is_last else None}

    def _body(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._is_chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        asked, answered = len(self._stream.prompt), self._stream.tokens
        return {"prompt_tokens": asked, "completion_tokens": answered, "total_tokens": asked + answered}
