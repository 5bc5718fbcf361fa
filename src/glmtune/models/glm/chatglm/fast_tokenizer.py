"""Convert the tokenizer and chat formats of ChatGLM2 and ChatGLM3 for stock transformers."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from glmtune.core.errors import InputError
from glmtune.models.glm.chatglm.templates import ChatGLM2Template, ChatGLM3Template
from glmtune.tokenization.sentence_piece import TOKENIZER_REMEDY

# The original's `sop` and `eop` have no brackets, so a tokenizer would find them in "philosophy" and "people".
_ADDED = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_OWN = ["<unk>", "<s>", "</s>"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
# A special token's name in a message must stay text. The template puts this noncharacter into the name, and the
# tokenizer takes it out again after it has looked for special tokens.
_BREAK = "\ufdd0"

# The original encodes some parts separately, so each begins with a word marker. Here a space stands for that marker,
# except after a special token, where the tokenizer adds it.
_CHATGLM2 = r"""{{- '[gMASK]<sop>' }}
{%- for message in messages if message.role == 'system' and message.content %}
    {{- as_text(message.content) ~ '\n\n' }}
{%- endfor %}
{%- set turn = namespace(number=1, asked=[]) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}
        {%- set turn.asked = turn.asked + [as_text(message.content)] %}
    {%- elif message.role == 'assistant' %}
        {{- '[Round ' ~ turn.number ~ ']\n\n问：' ~ turn.asked | join('\n') ~ '\n\n答：' }}
        {%- if loop.last and not add_generation_prompt %}
            {{- (' ' if message.content else '') ~ as_text(message.content) ~ '</s>' }}
        {%- else %}
            {{- as_text(message.content) ~ '\n\n' }}
        {%- endif %}
        {%- set turn.number = turn.number + 1 %}
        {%- set turn.asked = [] %}
    {%- elif message.role != 'system' %}
        {{- raise_exception('ChatGLM2 has no role ' ~ message.role) }}
    {%- endif %}
{%- endfor %}
{%- if turn.asked or add_generation_prompt %}
    {{- '[Round ' ~ turn.number ~ ']\n\n问：' ~ turn.asked | join('\n') ~ '\n\n' }}
    {{- '答：' if add_generation_prompt else '' }}
{%- endif %}
"""
_CHATGLM3 = r"""{{- '[gMASK]<sop>' }}
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant', 'observation'] %}
        {{- raise_exception('ChatGLM3 has no role ' ~ message.role) }}
    {%- endif %}
    {%- set content = message.content ~ ('\n' ~ message.tools | tojson(indent=4) if message.tools else '') %}
    {{- '<|' ~ message.role ~ '|>' ~ as_text((message.metadata or '') ~ '\n' ~ (' ' if content else '') ~ content) }}
    {%- if loop.last and message.role == 'assistant' and not add_generation_prompt %}
        {{- '<|observation|>' if message.metadata else '</s>' }}
    {%- endif %}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt else '' }}
"""


def fast_tokenizer(template: ChatGLM2Template | ChatGLM3Template, keeps_names_as_text: bool = True) -> Any:
    """Build the tokenizer with its chat template. Keeping special tokens' names as text needs a normalizer."""
    is_v3 = isinstance(template, ChatGLM3Template)
    backend = _converted(template.pieces.path, keeps_names_as_text)
    special = [*_OWN, *_ADDED, *(_ROLES if is_v3 else [])]
    backend.add_special_tokens(special)
    breaks = "".join(f" | replace({name!a}, {name[0] + _BREAK + name[1:]!a})" for name in special)
    breaks *= keeps_names_as_text
    as_text = "{%- macro as_text(text) %}{{- text" + breaks + " }}{%- endmacro %}\n"
    opening = [(name, backend.token_to_id(name)) for name in ("[gMASK]", "<sop>")]
    backend.post_processor = processors.TemplateProcessing("[gMASK] <sop> $A", special_tokens=opening)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        pad_token="<unk>",
        eos_token="</s>",
        chat_template=as_text + (_CHATGLM3 if is_v3 else _CHATGLM2),
    )


def _converted(path: Path, removes_breaks: bool) -> Tokenizer:
    """Convert a SentencePiece model. Unlike transformers' converters, this always adds the first word marker."""
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise InputError(f"{path} is not ChatGLM's tokenizer, which is a BPE model.", TOKENIZER_REMEDY)
    ids = {entry.piece: token for token, entry in enumerate(model.pieces)}
    scores = {entry.piece: entry.score for entry in model.pieces if entry.type == entry.NORMAL}
    # SentencePiece joins whichever neighbours make the piece with the best score.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    markers = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence([*[normalizers.Replace(_BREAK, "")] * removes_breaks, *markers])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend
