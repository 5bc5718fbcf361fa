"""What is trained, and how it learns."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from glmtune.core.config.options.fields import (
    Count,
    Index,
    MethodName,
    NotNegative,
    Options,
    Positive,
    Seed,
    Share,
    Tokens,
    option,
    split_commas,
)


class MethodOptions(Options):
    """method"""

    method: MethodName = option("lora", "what is trained")
    lora_rank: Count = option(8, "rank of each LoRA update")
    lora_alpha: Positive = option(16.0, "the update is scaled by alpha / rank")
    lora_dropout: Share = option(0.0, "dropout on the input of each update")
    lora_targets: Annotated[list[str], BeforeValidator(split_commas)] = option(
        [], "names of the layers to adapt, separated by commas (default: all linear layers but the head)"
    )
    dora: bool = option(False, "learn each weight's magnitude apart from its direction (DoRA)")
    rslora: bool = option(False, "scale by alpha / sqrt(rank) (rsLoRA)")
    trainable_tokens: Tokens = option(
        [],
        "tokens whose embedding and head rows are trained beside LoRA: names or ids separated by commas, or none "
        "(default: the data's control tokens whose rows were never trained)",
    )
    prefix_length: Count = option(128, "learnt keys and values in front of every layer")
    prefix_projection: bool = option(False, "produce the prefix with a two-layer network")
    prefix_dropout: Share = option(0.0, "dropout on the prefix")
    freeze_layers: Index | None = option(None, "lower layers to freeze (default: three quarters of them)")


class RecipeOptions(Options):
    """recipe"""

    batch_size: Count = option(8, "examples in one optimizer step")
    learning_rate: NotNegative | None = option(None, "peak learning rate (default: by method)")
    epochs: Positive | None = option(None, "passes over the data (default: 3)")
    max_steps: Count | None = option(None, "optimizer steps, instead of --epochs")
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "how the rate falls after the warm-up")
    final_rate_ratio: Share = option(0.0, "the share of the peak that the rate falls towards")
    warmup_ratio: Share | None = option(None, "share of the steps that warm up (default: 0.03)")
    warmup_steps: Index | None = option(None, "steps that warm up, instead of --warmup-ratio")
    warmup_shape: Literal["linear", "log"] = option("linear", "how the rate rises; log is DeepSpeed's default")
    weight_decay: NotNegative = option(0.0, "AdamW's decay, on matrices only")
    optimizer: Literal["adamw", "adamw-8bit"] = option("adamw", "the second keeps its state in a quarter of the memory")
    adam_beta1: Share = option(0.9, "AdamW's memory of the gradient")
    adam_beta2: Share = option(0.999, "AdamW's memory of its square")
    adam_epsilon: Positive = option(1e-8, "AdamW's floor under its divisor")
    model_dropout: bool = option(False, "use the dropout in the model's own config; the plan then affects the result")
    max_grad_norm: NotNegative = option(1.0, "clip the gradient to this norm; 0 for no clipping")
    label_smoothing: Share = option(0.0, "in the training loss only")
    seed: Seed = option(42, "fixes the order of examples, new weights and dropout")
