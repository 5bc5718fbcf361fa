"""Options' roles and aliases."""

import pytest
from pydantic import Field

from glmtune import InputError
from glmtune.cli.compat.translate import translate
from glmtune.cli.parser import parse
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import COMMANDS, Options, TrainOptions, canonical_name, option
from glmtune.core.config.recipe import all_rank_names, checksum_comment, recipe_names

# Saved runs carry a checksum over the values of these names. None may leave, and none that run.yaml has may join.
RECIPE = """
template mask_token quantize num_attention_heads system prompt_prefix thinking allow_special_tokens max_length
text_column text_unit task prompt_column response_column history_column reasoning_column overflow split
cross_document_attention boundary_loss data_weights order consumed_samples eval_fraction method batch_size learning_rate
schedule final_rate_ratio warmup_ratio warmup_steps warmup_shape weight_decay optimizer adam_beta1 adam_beta2
adam_epsilon model_dropout max_grad_norm label_smoothing seed
"""
# The checksum below was taken without these.
LATER = """
reward_weights group_size max_new_tokens temperature top_p top_k
router_loss
pack_examples
mask_history train_on_prompt train_on_turn_end shuffle eval_size
teacher_quantize distill_temperature cross_entropy_share
chosen_column rejected_column label_column beta simpo_gamma desirable_weight undesirable_weight
"""
METHODS = {
    "lora": "lora_rank lora_alpha lora_dropout lora_targets lora_experts dora rslora lora_plus_ratio trainable_tokens "
    "modules_to_save",
    "ptuning": "prefix_length prefix_projection prefix_dropout",
    "freeze": "freeze_layers trainable_layers",
    "full": "",
}


@pytest.mark.parametrize("method", METHODS)
def test_the_roles_give_the_recipe_that_saved_runs_have(method):
    recipe = {*RECIPE.split(), *LATER.split(), *METHODS[method].split()}
    assert set(recipe_names(method)) == recipe
    assert set(all_rank_names(method)) == recipe | {"dtype", "save_steps", "eval_steps", "keep_best", "patience"}


def test_the_recipes_checksum_is_stable():
    """A run that began before an option existed has no such key."""
    later = {"lora_experts", "lora_plus_ratio", "modules_to_save", *LATER.split()}
    assert checksum_comment(TrainOptions(data="a").model_dump(exclude=later)) == "# Checksum of the recipe: 34c3c6ef\n"


@pytest.mark.parametrize("declared", [1, Field(1, description="a size"), option("speed", 1, "a size")])
def test_an_option_without_a_role_cannot_be_declared(declared):
    with pytest.raises(TypeError, match=r"New\.size has no role"):

        class New(Options):
            size: int = declared


def test_no_alias_hides_an_option_or_another_alias():
    for kind in COMMANDS.values():
        for name in kind.model_fields:
            assert canonical_name(name) == canonical_name(kind.spec(name).alias or name) == name


@pytest.mark.parametrize(
    ("typed", "recompute"),
    [
        ("--gradient-checkpointing", True),
        ("--gradient_checkpointing True", True),
        ("--gradient-checkpointing=1", True),
        ("--no-gradient-checkpointing", False),
        ("--gradient_checkpointing false", False),
        ("--gradient_checkpointing=False", False),
        ("--recompute no", False),
    ],
)
def test_gradient_checkpointing_is_a_flag_that_leaves_the_config_file_alone(typed, recompute):
    arguments = ["train", *typed.split(), "run.yaml"]
    assert translate(arguments) is None
    call = parse(arguments)
    assert (call.config, call.given) == ("run.yaml", {"recompute": recompute})


def test_an_alias_is_a_yaml_key_and_a_python_argument(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("data: a\ngradient-checkpointing: true\nsave_total_limit: 5\n")
    options = command_options(TrainOptions, config, {"target_modules": "q,v"})
    assert (options.recompute, options.keep_checkpoints, options.lora_targets) == (True, 5, ["q", "v"])
    for name in ("recompute", "gradient_checkpointing"):
        assert command_options(TrainOptions, config, {name: False}).recompute is False


def test_an_option_under_both_of_its_names_is_refused(tmp_path):
    with pytest.raises(InputError, match="recompute is given twice"):
        command_options(TrainOptions, None, {"recompute": True, "gradient_checkpointing": False})
    (tmp_path / "run.yaml").write_text("recompute: true\ngradient_checkpointing: false\n")
    with pytest.raises(InputError, match=r"run\.yaml:2: recompute is already set at .*run\.yaml:1"):
        command_options(TrainOptions, tmp_path / "run.yaml", {})


@pytest.mark.parametrize(
    ("typed", "recompute"),
    [
        ("--model_name_or_path m --train_file d --gradient_checkpointing", True),
        ("--model_name_or_path m --train_file d --gradient_checkpointing False", None),  # The Trainer's default.
        ("--model_name_or_path m --train_file d --no-gradient-checkpointing", False),
        ("--load-pretrained m --data-dir d --gradient-checkpointing", True),
    ],
)
def test_gradient_checkpointing_among_another_tools_flags(typed, recompute):
    [(_, options)] = translate(["train", *typed.split()]).commands
    assert options.get("recompute") is recompute
