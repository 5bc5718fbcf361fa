"""Options that choose the model and its chat template."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from glmtune.core.chat.reasoning import ThinkingMode
from glmtune.core.config.options.base import PLAN, RECIPE, Options, option
from glmtune.core.config.options.fields import Count, MaskToken, PathText, Text
from glmtune.core.hub_names import HubName


def _on_or_off(value: Any) -> Any:
    """Restore on and off, which YAML reads as booleans."""
    return ("on" if value else "off") if isinstance(value, bool) else value


class ModelOptions(Options):
    """model"""

    model: PathText | None = option(RECIPE, None, "hub name or folder (default: --adapter's base model)", indirect=True)
    revision: Text | None = option(RECIPE, None, "hub branch, tag or commit (default: as in training)", indirect=True)
    hub: HubName | None = option(
        RECIPE, None, "where names are fetched from (default: as in training, or by $USE_MODELSCOPE_HUB)", indirect=True
    )
    adapter: PathText | None = option(
        RECIPE, None, "LoRA adapter or P-tuning prefix: folder or hub name", indirect=True
    )
    template: str = option(
        RECIPE, "auto", "chat template: tokenizer, plain, chatglm, chatglm2, chatglm3, glm4, glm or llamafactory:NAME"
    )
    mask_token: MaskToken | None = option(RECIPE, None, "GLM-10B's mask token (default: [sMASK])")
    quantize: Literal["int8", "int4", "nf4"] | None = option(RECIPE, None, "quantize the frozen linear layers")
    tokenizer: PathText | None = option(RECIPE, None, "path or hub name, if --model has no tokenizer", indirect=True)
    num_attention_heads: Count | None = option(RECIPE, None, "heads of a model-parallel GLM of an unpublished size")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        PLAN, "auto", "compute dtype; auto is float32 on a CPU", all_ranks=True
    )
    system: Text | None = option(RECIPE, None, "system prompt for records without one (default: as in training)")
    prompt_prefix: Text | None = option(RECIPE, None, "text before the first user message (default: as in training)")
    thinking: Annotated[ThinkingMode, BeforeValidator(_on_or_off)] = option(
        RECIPE, "auto", "whether replies begin with reasoning; auto follows each record, then what was trained"
    )
    allow_special_tokens: bool = option(RECIPE, False, "read text such as <|im_end|> as that special token")
    max_length: Count | None = option(RECIPE, None, "maximum tokens per example (default: 2048, or the model's limit)")
