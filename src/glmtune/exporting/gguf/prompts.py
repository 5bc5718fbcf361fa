"""The chat template of a GGUF file, written for llama.cpp's own Jinja engine and for the variables that it passes."""

import json
import re
from typing import Any

from glmtune.core.chat.template import Template
from glmtune.exporting.chat_template import PromptDefaults, framing_code, trained_kwargs
from glmtune.exporting.checks.prompts import compare_ids
from glmtune.exporting.gguf.vocabulary import Vocabulary
from glmtune.tokenization.jinja.renderer import QUESTION, Entry, source_of

# llama.cpp has no dict(). Its messages have few keys, so a copy can list them.
_COPIES = {
    "dict(message, content=framed.prefix ~ message.content)": (
        "{'role': 'user', 'content': framed.prefix ~ message.content}"
    ),
    "dict(messages[0], content=trained_system)": (
        "{'role': 'system', 'content': trained_system, 'tools': messages[0].tools or none}"
    ),
    "dict(message, role='user' if is_result else message.role, content=as_text.parts | join('\\n'))": (
        "{'role': ('user' if is_result else message.role), 'content': as_text.parts | join('\\n')}"
    ),
    "dict(messages[0], tools=offered.tools)": (
        "{'role': 'system', 'content': messages[0].content, 'tools': offered.tools}"
    ),
    "dict(message, role='observation')": "{'role': 'observation', 'content': message.content}",
}
_ESCAPE = re.compile(r"\\(?:u(00[01][0-9a-f])|.)")
_NO_TOOLS = "{%- set tools = tools if tools is defined else none %}\n"
# llama.cpp passes today's date, which would replace the fixed one that Llama 3.1 was trained with.
_NO_DATE = "{%- set date_string = date_of_training %}\n"
_NO_THINKING = "{%- set enable_thinking = force_thinking is defined and force_thinking %}\n"


class ChatTemplate:
    """The trained template, with the system prompt, the prompt prefix and the thinking mode built in."""

    def __init__(self, tokenizer: Any, template: Template, framing: PromptDefaults) -> None:
        self._tokenizer, self._template, self.framing = tokenizer, template, framing
        own = source_of(tokenizer)  # It has framing code of its own if the model is an earlier export.
        words = set(re.findall(r"\w+", own))
        has_fixed_date = "date_string" in words and "date_string" not in trained_kwargs(template, framing.usage)
        code = _NO_TOOLS * bool(re.search(r"tools is (not )?none", own)) + _NO_DATE * has_fixed_date
        self.source = _in_its_dialect(code + _token_names(tokenizer, words) + framing_code(template, framing) + own)
        # It always passes enable_thinking, and true unless asked, so no default in the template would ever apply.
        self.keeps_thinking_off = self._text([QUESTION]) != self.render([QUESTION])
        self.source = _NO_THINKING * self.keeps_thinking_off + self.source

    def render(self, entries: list[Entry], tools: list[Any] | None = None, **kwargs: Any) -> str:
        """Return the prompt that llama.cpp's server makes of a request."""
        return self._text(entries, tools=tools, **{"enable_thinking": True} | kwargs)

    def compare(self, vocabulary: Vocabulary) -> tuple[bool, list[str]]:
        """Return whether llama.cpp will give the token ids of training, and what differs."""
        tokenizer = vocabulary.as_in_llama_cpp()

        def ids(entries: list[Entry], tools: list[Any] | None, **kwargs: Any) -> list[int]:
            text = self.render(entries, tools, **kwargs, force_thinking=kwargs.get("enable_thinking", False))
            return tokenizer.encode(text, add_special_tokens=False).ids

        control = self._tokenizer.convert_ids_to_tokens(min(self._template.stop_ids))
        same, found = compare_ids("llama.cpp", ids, control, self._template, self.framing)
        if self.keeps_thinking_off:
            found.append(
                "llama.cpp turns thinking on unless asked, so the template ignores enable_thinking and keeps it off. "
                "To turn it on, pass force_thinking in chat_template_kwargs."
            )
        return same, found

    def _text(self, entries: list[Entry], **kwargs: Any) -> str:
        return self._tokenizer.apply_chat_template(
            entries, chat_template=self.source, tokenize=False, add_generation_prompt=True, **kwargs
        )


def _token_names(tokenizer: Any, words: set[str]) -> str:
    """Return Jinja that gives the special tokens among `words` their values in training.

    llama.cpp knows only bos_token and eos_token. Its eos_token is the file's first stop token, and where the tokenizer
    has no bos_token, it takes token 11 for one.
    """
    values = dict.fromkeys(["bos_token", "eos_token"], "undefined_in_training")
    values |= {name: json.dumps(token, ensure_ascii=False) for name, token in tokenizer.special_tokens_map.items()}
    return "".join(f"{{%- set {name} = {value} %}}\n" for name, value in values.items() if name in words)


def _in_its_dialect(source: str) -> str:
    for call, literal in _COPIES.items():
        source = source.replace(call, literal)
    # llama.cpp's lexer has no \u escapes, but takes a control character as it is.
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else match[0], source)
