"""Options for the method, the optimizer and the schedule."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from glmtune.core.config.options.base import RECIPE, Options, option
from glmtune.core.config.options.fields import (
    Count,
    Fraction,
    Index,
    MethodName,
    NonNegative,
    Positive,
    Seed,
    Tokens,
    split_commas,
)
from glmtune.core.tasks import CORPUS_TASKS


class MethodOptions(Options):
    """method"""

    method: MethodName = option(RECIPE, "lora", "LoRA, P-tuning v2, the upper layers only, or all weights")
    lora_rank: Count = option(RECIPE, 8, "LoRA rank", method="lora")
    lora_alpha: Positive = option(RECIPE, 16.0, "LoRA is scaled by alpha / rank", method="lora")
    lora_dropout: Fraction = option(RECIPE, 0.0, "dropout on LoRA's input", method="lora")
    lora_targets: Annotated[list[str], BeforeValidator(split_commas)] = option(
        RECIPE,
        [],
        "modules to adapt, comma-separated (default: all linear but the head)",
        method="lora",
        alias="target_modules",
    )
    lora_experts: bool = option(RECIPE, False, "adapt the routed experts of a mixture of experts too", method="lora")
    dora: bool = option(RECIPE, False, "use weight-decomposed LoRA (DoRA)", method="lora")
    rslora: bool = option(RECIPE, False, "scale by alpha / sqrt(rank) (rsLoRA)", method="lora")
    lora_plus_ratio: Positive = option(
        RECIPE, 1.0, "LoRA+: B and DoRA's magnitudes learn at this multiple of the rate", method="lora"
    )
    trainable_tokens: Tokens = option(
        RECIPE,
        [],
        "tokens whose embedding and head rows are trained too: comma-separated names or ids, or none "
        "(default: the data's untrained special tokens)",
        method="lora",
    )
    modules_to_save: Annotated[list[str], BeforeValidator(split_commas)] = option(
        RECIPE, [], "embedding, head or norms to train whole too, such as embed_tokens,lm_head", method="lora"
    )
    prefix_length: Count = option(RECIPE, 128, "virtual tokens per layer", method="ptuning", alias="num_virtual_tokens")
    prefix_projection: bool = option(RECIPE, False, "compute the prefix with a two-layer MLP", method="ptuning")
    prefix_dropout: Fraction = option(RECIPE, 0.0, "dropout on the prefix", method="ptuning")
    freeze_layers: Index | None = option(
        RECIPE, None, "lower layers to freeze (default: three quarters)", method="freeze"
    )
    trainable_layers: Count | None = option(
        RECIPE, None, "train only this many upper layers, and not the last norm or the head", method="freeze"
    )

    def frozen_layers(self, layers: int) -> int:
        """How many of a model's `layers` the method freeze leaves as they are."""
        if self.trainable_layers:
            return max(layers - self.trainable_layers, 0)
        return layers * 3 // 4 if self.freeze_layers is None else self.freeze_layers


class RecipeOptions(Options):
    """optimisation"""

    batch_size: Count = option(RECIPE, 8, "global batch size: examples, pairs or prompts per optimizer step")
    learning_rate: NonNegative | None = option(RECIPE, None, "peak learning rate (default: by method and task)")
    epochs: Positive | None = option(RECIPE, None, "passes over the data (default: 3 for sft, else 1)", indirect=True)
    max_steps: Count | None = option(RECIPE, None, "optimizer steps, instead of --epochs", indirect=True)
    schedule: Literal["linear", "cosine", "constant"] = option(
        RECIPE, "linear", "learning rate decay after the warm-up", alias="lr_scheduler_type"
    )
    final_rate_ratio: Fraction = option(
        RECIPE, 0.0, "final learning rate as a fraction of the peak", alias="min_lr_ratio"
    )
    warmup_ratio: Fraction | None = option(RECIPE, None, "fraction of the steps that warm up (default: 0.03)")
    warmup_steps: Index | None = option(RECIPE, None, "warm-up steps, instead of --warmup-ratio")
    warmup_shape: Literal["linear", "log", "from-zero"] = option(
        RECIPE, "linear", "warm-up curve; from-zero is transformers', whose first step has no rate", alias="warmup_type"
    )
    weight_decay: NonNegative = option(RECIPE, 0.0, "AdamW's weight decay, on matrices only")
    optimizer: Literal["adamw", "adamw-8bit"] = option(RECIPE, "adamw", "8-bit state takes a quarter of the memory")
    adam_beta1: Fraction = option(RECIPE, 0.9, "AdamW's first-moment decay")
    adam_beta2: Fraction = option(RECIPE, 0.999, "AdamW's second-moment decay")
    adam_epsilon: Positive = option(RECIPE, 1e-8, "AdamW's epsilon")
    model_dropout: bool = option(RECIPE, False, "use the model config's dropout; the plan then affects the result")
    max_grad_norm: NonNegative = option(RECIPE, 1.0, "gradient clipping norm; 0 for off")
    label_smoothing: Fraction = option(
        RECIPE, 0.0, "label smoothing, in the training loss only", tasks=("sft", *CORPUS_TASKS)
    )
    router_loss: NonNegative = option(
        RECIPE, 0.0, "coefficient of the loss that balances a mixture's experts, taken for each example"
    )
    seed: Seed = option(RECIPE, 42, "random seed for data order, initialization and dropout")
