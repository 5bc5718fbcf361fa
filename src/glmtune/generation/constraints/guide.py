"""Hold one reply to a grammar, token by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from glmtune.core.errors import RunError
from glmtune.generation.constraints.closing import find_closing
from glmtune.generation.constraints.matcher import Matcher, cause
from glmtune.generation.vocabulary import Vocabulary

Closes = Literal["nothing", "reasoning", "answer"]
"""The last part of a reply that is closed in time, rather than cut off, if it would outrun the token limit."""

_MOST_KEPT_FOR_THE_ANSWER = 512
_TOKENS_BETWEEN_FAILED_SEARCHES = 16


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar at its start. Its matchers are copied, never advanced."""

    tokens: Matcher
    symbols: Matcher
    exits: Sequence[str]
    """The markers that end its stretches of free text."""
    end_of_reasoning: str
    closing: str | None
    """A short reply that it accepts, if one is known."""
    closes: Closes


class Guide:
    """Masks the tokens that a grammar forbids, and keeps enough of the token limit to finish the reply."""

    def __init__(self, vocabulary: Vocabulary, grammar: Grammar, limit: int) -> None:
        self._vocabulary, self._grammar = vocabulary, grammar
        self._tokens, self._symbols = grammar.tokens.deep_copy(), grammar.symbols.deep_copy()
        self._left = limit - 1  # One is the stop token's.
        self._for_answer = min(limit // 4, _MOST_KEPT_FOR_THE_ANSWER)
        self._closing = grammar.closing
        self._forced: list[int] = []
        self.closed_early = False
        """Whether the limit made the guide end the reasoning or the answer in the model's place."""

    def mask(self, scores: torch.Tensor) -> None:
        """Set each forbidden token's score to minus infinity. Rows beyond the vocabulary are forbidden."""
        allowed = np.frombuffer(self._tokens.compute_logit_bias(), dtype=np.uint8)[: len(scores)]
        if self._tokens.is_error() or not allowed.any():
            raise self._failure()
        scores[len(allowed) :] = -torch.inf
        scores[: len(allowed)].masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)

    def take(self, token: int) -> int:
        """Advance by an allowed token, or by the closing's next one if no room would be left to finish. Return it."""
        if not self._forced and token not in self._vocabulary.stop_ids:
            symbols = self._after(token)
            closing = self._closing_after(token, symbols)
            if not self._must_close(closing):
                return self._advance(token, symbols, closing)
        if not self._forced:
            return token if token in self._vocabulary.stop_ids else self._vocabulary.stop_ids[0]
        token = self._forced.pop(0)
        assert self._closing is not None
        return self._advance(token, self._after(token), self._closing[len(self._vocabulary.spellings[token]) :])

    def _must_close(self, later: str | None) -> bool:
        """Decide whether to follow the present closing, given the one that would follow the model's token."""
        if self._closing is None or later is None:
            return False
        marker = self._grammar.end_of_reasoning
        is_reasoning = bool(marker) and self._closing.startswith(marker) and later.startswith(marker)
        if not (is_reasoning or self._grammar.closes == "answer"):
            return False
        if self._fits(later, self._left - 1 - self._for_answer * is_reasoning):
            return False
        if not self._fits(self._closing, self._left):
            return False
        self._forced = self._vocabulary.tokenize(marker if is_reasoning else self._closing) or []
        self.closed_early = True
        return True

    def _fits(self, closing: str, tokens: int) -> bool:
        if len(closing) <= tokens:
            return True
        ids = self._vocabulary.tokenize(closing)
        return ids is not None and len(ids) <= tokens

    def _after(self, token: int) -> Matcher:
        symbols = self._symbols.deep_copy()
        symbols.consume_tokens([*map(ord, self._vocabulary.spellings[token])])
        return symbols

    def _closing_after(self, token: int, symbols: Matcher) -> str | None:
        if self._grammar.closes == "nothing":
            return None
        if symbols.is_accepting():
            return ""
        if self._closing is None and self._left % _TOKENS_BETWEEN_FAILED_SEARCHES:
            return None
        spelling = self._vocabulary.spellings[token]
        if self._closing and self._closing.startswith(spelling):
            return self._closing[len(spelling) :]
        # Within a string the same closing serves, which is far quicker to check than to find.
        if self._closing and len(self._closing) < self._left - self._for_answer:
            trial = symbols.deep_copy()
            if trial.try_consume_tokens([*map(ord, self._closing)]) == len(self._closing) and trial.is_accepting():
                return self._closing
        return find_closing(symbols.deep_copy(), self._grammar.exits)

    def _advance(self, token: int, symbols: Matcher, closing: str | None) -> int:
        if not self._tokens.consume_token(token):
            raise self._failure()
        self._symbols, self._closing, self._left = symbols, closing, self._left - 1
        return token

    def _failure(self) -> RunError:
        reason = cause(self._tokens.get_error()) or "the tokenizer has no token for what must follow"
        return RunError(f"The reply cannot be held to its format: {reason}.", "Simplify the schema.")
