"""Which model, and how its prompts are framed."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from glmtune.core.chat.reasoning import ThinkingMode
from glmtune.core.config.options.fields import Count, MaskToken, Options, PathText, Text, option


def _on_or_off(value: Any) -> Any:
    """Unquoted in YAML, on and off are booleans."""
    return ("on" if value else "off") if isinstance(value, bool) else value


class ModelOptions(Options):
    """model"""

    model: PathText | None = option(None, "hub name or folder (default: the base model that --adapter names)")
    revision: Text | None = option(None, "branch, tag or commit of a hub --model (default: the commit trained on)")
    adapter: PathText | None = option(None, "folder of a LoRA adapter or a P-tuning prefix")
    template: str = option("auto", "chat format: tokenizer, plain, chatglm, chatglm2, chatglm3, glm4 or glm")
    mask_token: MaskToken | None = option(None, "GLM-10B's blank: [MASK], [gMASK], or by default [sMASK]")
    quantize: Literal["int8", "int4", "nf4"] | None = option(None, "keep the frozen linear layers in 8 or 4 bits")
    tokenizer: PathText | None = option(None, "folder, file or hub name of the tokenizer, if --model has none")
    num_attention_heads: Count | None = option(None, "of a model-parallel GLM checkpoint of an unpublished size")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", "of the arithmetic; float32 on a CPU")
    system: Text | None = option(None, "system prompt where a record has none (default: the one trained with)")
    prompt_prefix: Text | None = option(None, "text in front of the first question (default: the one trained with)")
    thinking: Annotated[ThinkingMode, BeforeValidator(_on_or_off)] = option(
        "auto",
        "whether replies begin with reasoning; auto follows each record in training, and the training afterwards",
    )
    allow_special_tokens: bool = option(
        False, "read a control token's name in a text, such as <|im_end|>, as that token"
    )
    max_length: Count | None = option(None, "most tokens in one example (default: 2048, or the model's limit)")
