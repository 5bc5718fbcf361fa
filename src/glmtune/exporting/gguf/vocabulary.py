"""Describe a tokenizer for llama.cpp, which has its own code for each kind, or refuse one that it lacks."""

import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from glmtune.exporting.gguf.conversion import Setting
from glmtune.exporting.gguf.errors import cannot_hold
from glmtune.tokenization.jinja.renderer import opening_ids

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's token types.
_MARKER = "▁"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _MARKER}
_MARK_START = {"type": "Prepend", "prepend": _MARKER}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
)
_PRE_TOKENIZERS: dict[tuple[str, ...], dict[bool, str]] = {
    (_GPT2,): {False: "gpt-2"},
    (r"\p{N}", _GPT2): {False: "smollm"},
    (_WORDS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): {False: "glm4", True: "llama-bpe"},
    (_WORDS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): {False: "qwen2"},
    (_WORDS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES,): {False: "qwen35"},
    (rf"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}",): {True: "tekken"},
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK + _SPACES): {False: "deepseek-v3"},
}
"""llama.cpp's pre-tokenizers: by the patterns that split a text, and by whether a known word skips the merges."""
_ENDS_BY_NAME = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
}
"""llama.cpp stops at these names, whatever the file says."""
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class Vocabulary:
    def __init__(
        self, tokenizer: Any, rows: int, stops: Collection[int], visible: Collection[int], architecture: str
    ) -> None:
        """`rows` is the embedding's. `visible` are the special tokens that a reply's parser must see."""
        self._tokenizer = tokenizer
        self._spec = spec = json.loads(tokenizer.backend_tokenizer.to_str())
        model = spec["model"]
        if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            raise cannot_hold(f"llama.cpp cannot reproduce this {model['type']} tokenizer")
        self.differences: list[str] = []
        self._added = {token["id"]: token for token in spec["added_tokens"]}
        names = {token: name for name, token in model["vocab"].items()}
        names |= {token: added["content"] for token, added in self._added.items()}
        self._types = [_NORMAL if token in names else _UNUSED for token in range(rows)]
        self._names = [names.get(token, f"[PAD{token}]") for token in range(rows)]
        if len(set(self._names)) < rows:
            raise cannot_hold("the tokenizer has two tokens of the same name, which llama.cpp cannot load")
        for token, added in self._added.items():
            if token < rows:
                is_control = token in stops or (added["special"] and token not in visible)
                self._types[token] = _CONTROL if is_control else _USER_DEFINED
        is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(spec["pre_tokenizer"]))
        self._settings = self._byte_level() if is_byte_level else self._sentence_piece(architecture)
        self._add_stops(sorted(stops))
        opening = opening_ids(tokenizer)
        self.opening = self._names[opening[0]] if len(opening) == 1 else ""
        """The one token that the tokenizer puts before any text, if there is one."""
        ids = {"bos": opening[0] if self.opening else tokenizer.bos_token_id, "padding": tokenizer.pad_token_id}
        ids["unknown"] = tokenizer.unk_token_id
        self._settings |= {f"{key}_token_id": token for key, token in ids.items() if token is not None and token < rows}
        if stripping := [added["content"] for added in self._added.values() if added["lstrip"] or added["rstrip"]]:
            self.differences.append(f"The tokenizer drops white space beside {stripping[0]}, and llama.cpp keeps it.")

    def settings(self, adds_opening: bool) -> dict[str, Setting]:
        own = {"tokens": self._names, "token_type": self._types, "add_bos_token": adds_opening, "add_eos_token": False}
        return {f"tokenizer.ggml.{key}": value for key, value in (self._settings | own).items()}  # type: ignore[misc]

    def as_in_llama_cpp(self) -> Tokenizer:
        """Return the tokenizer without the steps that llama.cpp lacks, to predict the ids that it will give."""
        spec = self._spec | {"normalizer": None, "truncation": None, "padding": None}
        plain = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)
        spec["added_tokens"] = [added | plain for added in self._added.values()]
        if self._settings["model"] == "gpt2":
            spec["model"] = spec["model"] | {"unk_token": None}
        else:
            steps = [_MARK_START, _MARK_SPACES] if self._settings["add_space_prefix"] else [_MARK_SPACES]
            spec |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        return Tokenizer.from_str(json.dumps(spec))

    def _byte_level(self) -> dict[str, Setting]:
        model = self._spec["model"]
        for step in _steps(self._spec["normalizer"]):
            if step["type"] != "NFC":
                raise cannot_hold(f"the tokenizer has a {step['type']} normalizer, and llama.cpp has none")
            self.differences.append(
                "The tokenizer composes letters with their combining accents (NFC), and llama.cpp does not. "
                "That matters only for text that has them apart."
            )
        patterns = tuple(pattern for step in _steps(self._spec["pre_tokenizer"]) for pattern in _patterns(step))
        names, skips_merges = _PRE_TOKENIZERS.get(patterns), bool(model.get("ignore_merges"))
        if not names or (skips_merges not in names and not self._merges_reach_every_word()):
            raise cannot_hold("none of llama.cpp's pre-tokenizers splits a text as this tokenizer does")
        name = names.get(skips_merges) or next(iter(names.values()))
        if name == "tekken":
            self.differences.append(
                "llama.cpp splits words at a change of case only for ASCII letters, and counts no combining mark as "
                "a letter, so such text can get other ids than in training."
            )
        if (unknown := model.get("unk_token")) and not model["vocab"].keys() >= set(ByteLevel.alphabet()):
            self.differences.append(f"The tokenizer gives {unknown} for a byte that it lacks, and llama.cpp drops it.")
        return {"model": "gpt2", "pre": name, "merges": self._merges()}

    def _merges(self) -> list[str]:
        # llama.cpp wants at least one, and no text has this pair of byte-level symbols.
        return [" ".join(pair) for pair in self._spec["model"]["merges"]] or ["\uffff \uffff"]

    def _merges_reach_every_word(self) -> bool:
        """Whether `ignore_merges` makes no difference."""
        model = self._spec["model"]
        merging = Tokenizer.from_str(json.dumps(self._spec | {"model": model | {"ignore_merges": False}})).model
        return all(
            len(merging.tokenize(name)) <= 1 for name, token in model["vocab"].items() if token not in self._added
        )

    def _sentence_piece(self, architecture: str) -> dict[str, Setting]:
        model, backend = self._spec["model"], self._tokenizer.backend_tokenizer
        steps = [*_steps(self._spec["normalizer"]), *_steps(self._spec["pre_tokenizer"])]
        has_bytes = model.get("byte_fallback") and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
        marks_spaces = _MARK_SPACES in steps or any(step["type"] == "Metaspace" for step in steps)
        if not has_bytes or not all(map(_only_marks_spaces, steps)) or not marks_spaces:
            raise cannot_hold("the tokenizer is neither byte-level BPE nor SentencePiece's BPE with byte fallback")
        ranks: dict[str, int] = {}
        for rank, (left, right) in enumerate(model["merges"]):
            ranks.setdefault(left + right, rank)
        for token, name in enumerate(self._names):
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                self._types[token] = _BYTE
            elif name == model.get("unk_token"):
                self._types[token] = _UNKNOWN
            elif self._types[token] == _USER_DEFINED and _MARKER in name and name in ranks:
                self._types[token] = _NORMAL  # llama.cpp would print the markers of Gemma's runs of spaces.
        # llama.cpp marks the start of the text and of every part after a special token, or of none. Chats decide.
        special = next((added["content"] for added in self._added.values() if added["special"]), "")
        alone, after = (backend.encode(text, add_special_tokens=False).tokens for text in ("a", f"{special}a"))
        marks_start = _MARKER in "".join(after).removeprefix(special)
        if _MARKER in "".join(alone) and not marks_start:
            self.differences.append("A prompt without the chat template needs a space in front in llama.cpp.")
        if (
            architecture == "gemma4"
            and not marks_start
            and self._tokenizer.bos_token_id in opening_ids(self._tokenizer)
        ):
            return {"model": "gemma4", "add_space_prefix": False, "merges": self._merges()}
        self._check_merges_follow_scores(ranks)
        scores = [-float(ranks.get(name, len(model["merges"]))) for name in self._names]
        return {"model": "llama", "pre": "default", "add_space_prefix": marks_start, "scores": scores}

    def _check_merges_follow_scores(self, ranks: dict[str, int]) -> None:
        """llama.cpp joins any two neighbours that spell a token, so the tokenizer must have a merge for each pair."""
        pieces = {name for name, kind in zip(self._names, self._types, strict=True) if kind == _NORMAL}
        merges = set(map(tuple, self._spec["model"]["merges"]))
        for name in pieces:
            for pair in ((name[:cut], name[cut:]) for cut in range(1, len(name))):
                if pair not in merges and all(part in ranks or (len(part) == 1 and part in pieces) for part in pair):
                    raise cannot_hold(f"llama.cpp would join {pair[0]!r} and {pair[1]!r}, and the tokenizer does not")

    def _add_stops(self, stops: list[int]) -> None:
        """Fill the file's three places for stop tokens: the tokenizer's own, then those that llama.cpp would miss."""
        own = self._tokenizer.eos_token_id
        stops.sort(key=lambda token: (token != own, self._names[token] in _ENDS_BY_NAME))
        self._settings |= dict(zip(_STOP_KEYS, stops, strict=False))
        self._settings["eos_token_ids"] = stops  # Ollama's own engine reads this.
        self.stop_names = [self._names[token] for token in stops]
        if missed := [name for name in self.stop_names[len(_STOP_KEYS) :] if name not in _ENDS_BY_NAME]:
            self.differences.append(
                f"GGUF holds three stop tokens, so llama.cpp does not stop at {', '.join(missed)}. "
                "Start it with --special, and give those as `stop`."
            )


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a normalizer or a pre-tokenizer of tokenizer.json."""
    if step and step["type"] == "Sequence":
        return [each for inner in step.get("normalizers", step.get("pretokenizers", [])) for each in _steps(inner)]
    return [step] if step else []


def _patterns(step: dict[str, Any]) -> list[str]:
    """Return the patterns by which a step of a byte-level pre-tokenizer splits. One that llama.cpp lacks gives ""."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return [_GPT2] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [r"\p{N}"]
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return [step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")]
    return [""]


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step["replacement"] == _MARKER and not step["split"]
    # Gemma splits at spaces after it has replaced them all.
    return step in (_MARK_SPACES, _MARK_START) or (step["type"] == "Split" and step["pattern"] == {"String": " "})
