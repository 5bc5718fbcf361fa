"""Compile a grammar with llguidance, for a model's tokens or for single symbols."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from glmtune.core.errors import InputError
from glmtune.core.system.extras import import_extra
from glmtune.generation.constraints import lark
from glmtune.generation.vocabulary import BYTES, Vocabulary

Matcher = Any
"""An `llguidance.LLMatcher`."""
_TOKENIZERS: WeakKeyDictionary[Vocabulary, tuple[Any, Any]] = WeakKeyDictionary()
# Otherwise llguidance allows one way to tokenize text that the grammar dictates, which may not be the model's way.
_ANY_TOKENIZATION = '%llguidance {"no_forcing": true}\n'


def compile_grammar(grammar: str, vocabulary: Vocabulary) -> tuple[Matcher, Matcher]:
    """Return a matcher of the vocabulary's tokens, and one of its symbols, whose steps cost far less."""
    library = llguidance()
    if vocabulary not in _TOKENIZERS:
        symbols = [chr(symbol) for symbol in range(BYTES + len(vocabulary.controls))]
        stops = [ord(vocabulary.spellings[token]) for token in vocabulary.stop_ids]
        _TOKENIZERS[vocabulary] = _tokenizer(vocabulary.spellings, vocabulary.stop_ids), _tokenizer(symbols, stops)
    matchers = []
    for tokenizer, text in zip(_TOKENIZERS[vocabulary], (_ANY_TOKENIZATION + grammar, grammar), strict=True):
        matchers.append(library.LLMatcher(tokenizer, text, log_level=0))
        check(matchers[-1])
    return matchers[0], matchers[1]


def check(matcher: Matcher) -> None:
    _refuse(matcher.get_error())


def check_schema(schema: Mapping[str, Any]) -> None:
    _refuse(llguidance().LLMatcher.validate_grammar(f"start: {lark.json_value(schema)}"))


def _refuse(error: str) -> None:
    if error:
        raise InputError(f"The schema is not supported: {cause(error)}.", "Simplify it.")


def cause(error: str) -> str:
    """Shorten an error of llguidance, which quotes the grammar."""
    text = re.split(r"\n +\d+ \| |\n<state>", error)[0]
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", text)
    if re.search(r"Current row has|grammar\.symbols", text):
        return "it offers too many choices in one place"
    if text.startswith("NoExtension"):
        return "nothing satisfies it"
    if outside := re.match(r"Resource (.{1,200}?) is not present", text):
        return f"it refers to {outside[1]}, and nothing outside a schema is read"
    return " ".join(text.partition(". Enable ")[0].split())[:300]


def llguidance() -> Any:
    return import_extra("llguidance", "constrained", "Constrained decoding")


@dataclass
class _Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


def _tokenizer(spellings: Sequence[str], stop_ids: list[int]) -> Any:
    library = llguidance()
    special = [token for token, spelling in enumerate(spellings) if spelling and ord(spelling[0]) >= BYTES]
    # A leading 0xFF marks a special token for llguidance. No UTF-8 text has that byte.
    tokens = [b"" if "\xff" in each or max(each, default="") > "\xff" else each.encode("latin-1") for each in spellings]
    for token in special:
        tokens[token] = b"\xff" + lark.control(ord(spellings[token])).encode()
    single = {each[0]: token for token, each in enumerate(tokens) if len(each) == 1}
    wrapped = _Tokens(tokens, special, stop_ids[0], lambda text: [single[byte] for byte in text if byte in single])
    return library.LLTokenizer(library.TokenizerWrapper(wrapped), eos_token=stop_ids)
