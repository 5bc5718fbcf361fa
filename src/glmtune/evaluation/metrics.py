"""Scores for generated replies. ROUGE and BLEU are those of ChatGLM's ADGEN table, from the same libraries."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from glmtune.core.chat.template import Template

_ROUGES = ("rouge-1", "rouge-2", "rouge-l")
_RUN = 4
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
# A character of Chinese or Japanese, a word, or a mark. A word is cut at 16 letters, so that "hahaha..." repeats.
_UNIT = re.compile(rf"[^\W{_UNSPACED}]{{1,16}}|\S")


def text_metrics(
    predictions: Sequence[str], references: Sequence[str], stopped: Sequence[bool], template: Template
) -> dict[str, float]:
    """Means over the records: ROUGE and BLEU from 0 to 100, the rest from 0 to 1."""
    rows = []
    for prediction, reference, ended in zip(predictions, references, stopped, strict=True):
        # As the tokenizer gives it back, since no reply can be closer.
        reachable = template.round_trip(reference)
        matches = prediction.strip() in (reachable.strip(), reference.strip())
        overlap = _overlap(prediction, prediction if matches else reachable)
        rows.append({"exact_match": matches, **overlap, "stopped": ended, "repetition": repetition(prediction)})
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def repetition(text: str) -> float:
    """The share of its runs of four words that have occurred in it before."""
    units = _UNIT.findall(text)
    runs = [tuple(units[start : start + _RUN]) for start in range(len(units) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _overlap(prediction: str, reference: str) -> dict[str, float]:
    if not prediction.strip() or not reference.strip():  # rouge_chinese would raise.
        return dict.fromkeys([*_ROUGES, "bleu-4", "bleu-4-words"], 0.0)
    cut, rouge = _word_cutter(), _rouge()
    predicted, wanted = " ".join(cut(prediction)), " ".join(cut(reference))
    [scores] = rouge.get_scores(predicted, wanted)
    return {name: 100 * scores[name]["f"] for name in _ROUGES} | {
        "bleu-4": _bleu(list(prediction), list(reference)),
        # Any two English texts share many runs of four letters.
        "bleu-4-words": _bleu(predicted.split(), wanted.split()),
    }


def _bleu(prediction: list[str], reference: list[str]) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    return 100.0 * sentence_bleu([reference], prediction, smoothing_function=SmoothingFunction().method3)


@cache
def _word_cutter() -> Callable[[str], list[str]]:
    with warnings.catch_warnings(action="ignore"):  # Of its own old escapes and imports.
        import jieba

    # Left to itself, jieba would unmarshal whatever is named jieba.cache in the shared temporary folder.
    cutter = jieba.Tokenizer()
    cutter.FREQ, cutter.total = cutter.gen_pfdict(cutter.get_dict_file())
    cutter.initialized = True
    return cutter.lcut


@cache
def _rouge() -> Any:
    with warnings.catch_warnings(action="ignore"):
        from rouge_chinese import Rouge

    return Rouge()
