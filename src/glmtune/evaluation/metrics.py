"""Scores for a reply as text. ROUGE and BLEU are those of ChatGLM's ADGEN table, from the same libraries."""

import re
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from glmtune.core.chat.template import Template

_ROUGES = ("rouge-1", "rouge-2", "rouge-l")
OVERLAPS = (*_ROUGES, "bleu-4", "bleu-4-words")
_NGRAM = 4
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
# A character of Chinese or Japanese, a word, or a mark. A word is cut at 16 letters, so that "hahaha..." repeats.
_UNIT = re.compile(rf"[^\W{_UNSPACED}]{{1,16}}|\S")


def text_scores(prediction: str, reference: str, stopped: bool, template: Template) -> dict[str, float]:
    """Score one reply: ROUGE and BLEU from 0 to 100, the rest from 0 to 1."""
    # The tokenizer may normalize the reference, and no reply can be closer than that.
    reachable = template.round_trip(reference)
    matches = prediction.strip() in (reachable.strip(), reference.strip())
    overlap = _overlap(prediction, prediction if matches else reachable)
    return {"exact_match": matches, **overlap, "stopped": stopped, "repetition": repetition(prediction)}


def repetition(text: str) -> float:
    """Return the fraction of a text's word 4-grams that are repeats."""
    units = _UNIT.findall(text)
    ngrams = [tuple(units[start : start + _NGRAM]) for start in range(len(units) - _NGRAM + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _overlap(prediction: str, reference: str) -> dict[str, float]:
    if not prediction.strip() or not reference.strip():  # rouge_chinese would raise.
        return dict.fromkeys(OVERLAPS, 0.0)
    cut, rouge, bleu = _libraries()
    predicted, wanted = " ".join(cut(prediction)), " ".join(cut(reference))
    [scores] = rouge.get_scores(predicted, wanted)
    return {name: 100 * scores[name]["f"] for name in _ROUGES} | {
        "bleu-4": 100.0 * bleu([list(reference)], list(prediction)),
        # Any two English texts share many character 4-grams.
        "bleu-4-words": 100.0 * bleu([wanted.split()], predicted.split()),
    }


@cache
def _libraries() -> tuple[Callable[[str], list[str]], Any, Callable[..., float]]:
    """Import the word segmenter, ROUGE and BLEU, which are slow to load."""
    with warnings.catch_warnings(action="ignore"):  # They have deprecated escapes and imports.
        import jieba
        from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
        from rouge_chinese import Rouge

    # By default, jieba would unmarshal whatever is named jieba.cache in the shared temporary folder.
    tokenizer = jieba.Tokenizer()
    tokenizer.FREQ, tokenizer.total = tokenizer.gen_pfdict(tokenizer.get_dict_file())
    tokenizer.initialized = True
    return tokenizer.lcut, Rouge(), partial(sentence_bleu, smoothing_function=SmoothingFunction().method3)
