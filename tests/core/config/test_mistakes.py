"""Every wrong option is listed in one refusal, and a name is suggested only when it means the same."""

import pytest

import glmtune
from glmtune.cli.parser import parse
from glmtune.core.config.options import COMMANDS, EvalOptions, TrainOptions
from glmtune.core.config.suggestions import _MEANT, meant_option, suggestion


def listed(message):
    heading, *lines = message.splitlines()
    assert f"{len(lines)} mistakes" in heading
    return [line.strip() for line in lines]


def assert_lists(message, *starts):
    lines = listed(message)
    assert len(lines) == len(starts), lines
    assert all(map(str.startswith, lines, starts)), lines


def test_a_file_and_flags_are_refused_together_in_order(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text(
        "model: m\nlora_rnak: 4\nbatch_size: many\nepochs: 2\nmax_steps: 3\nseed: 1\nseed: 2\nplot_loss: true\n"
        "warmup_ratio: 0.1\nwarmup_steps: 5\nsplit: 9,1\n"
    )
    flags = "--lr 1 --dora=maybe --method lroa --order megatron --system --json stray"
    outcome = cli("train", "a.yaml", *flags.split())
    assert outcome.status == 2
    assert_lists(
        outcome.json["error"],
        "a.yaml:2: unknown key lora_rnak. Did you mean lora_rank?",
        "a.yaml:3: batch_size is 'many'",
        "a.yaml:4, a.yaml:5: --epochs and --max-steps set the same thing",
        "a.yaml:7: seed is already set at a.yaml:6",
        "a.yaml:8: unknown key plot_loss. --help lists",
        "a.yaml:9, a.yaml:10: --warmup-ratio and --warmup-steps",
        "a.yaml:11: --split is for --task pretrain",
        "Unknown option --lr for train. Did you mean --learning-rate?",
        "--dora is 'maybe'",
        "--system: expected one argument",
        "Unexpected argument stray",
        "--data is missing",
        "--method is 'lroa'",
        "--order is for --task pretrain",
        "--output is missing",
    )


def test_a_python_call_lists_all():
    with pytest.raises(glmtune.InputError) as refusal:
        glmtune.evaluate(data="d", temprature=1, top_p=7, compare_base=True, lora_rank=4)
    assert_lists(
        str(refusal.value),
        "Unknown option temprature. Did you mean temperature?",
        "Unknown option lora_rank. It is an option of train",
        "--top-p is 7",
        "--compare-base needs an --adapter",
        "--model is missing",
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "--dtaa d --model m --output o",
        "--data d --model m --output-dir o",
        "--data d --adaptor a --output o",
        "--data d --model m --output o --task pretrian --split 9,1",
        "--data d --model m --output o --task pretrain --consumed-samples 4 --max-stpes 3",
        "absent.yaml --split 9,1",
    ],
)
def test_a_mistake_is_not_reported_again_through_its_consequences(cli, arguments):
    outcome = cli("train", *arguments.split())
    assert outcome.status == 2
    assert "mistakes" not in outcome.err


def test_flags_are_checked_beside_a_broken_file(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("data: [a\nseed: 1")
    error = cli("train", "--fp16", tmp_path / "a.yaml", "--seed", "-1", "--json").json["error"]
    assert_lists(error, f"{tmp_path / 'a.yaml'}:2: not valid YAML", "Unknown option --fp16", "--seed is '-1'")


def test_thousands_of_mistakes_are_counted():
    with pytest.raises(glmtune.InputError, match=r"(?s)have 3,000 mistakes.*And 2,950 more"):
        glmtune.chat(model="m", **{f"key{number}": 1 for number in range(3000)})


def test_a_value_may_begin_with_a_hyphen():
    call = parse(["chat", "--prompt", "--x is what?", "--length-penalty", "-1e-1", "--system", "-", "--", "-a.yaml"])
    assert call.given == {"prompt": "--x is what?", "length_penalty": "-1e-1", "system": "-"}
    assert call.config == "-a.yaml"


@pytest.mark.parametrize(
    "pair",
    [
        "modle:model",
        "batchsize:batch_size",
        "Learning_Rate:learning_rate",
        "leanring_rat:learning_rate",
        "epoch:epochs",
        "warm_up_steps:warmup_steps",
        "rank_lora:lora_rank",
        "optimiser:optimizer",
        "cutoff_len:max_length",
        "cutof_len:max_length",
        "lora_r:lora_rank",
        "val_size:eval_fraction",
        "beta2:adam_beta2",
        "lora_target:lora_targets",
    ],
)
def test_a_typo_or_another_tools_name_gets_a_suggestion(pair):
    typed, meant = pair.split(":")
    assert meant_option(typed, TrainOptions) == meant


def test_a_name_that_only_looks_alike_gets_none():
    alike = (
        "min_length max_samples logging_steps lora_bias lora adam_beta3 eval_strategy save_strategy data_seed mode "
        "dataset_dir overwrite_cache test_column top_n min_p ddp_timeout report_to model_type lora_layers speed "
        "max_target_length num_workers do_eval tokenize log_steps"
    )
    for kind in (TrainOptions, EvalOptions):
        assert {name: meant for name in alike.split() if (meant := meant_option(name, kind))} == {}
    assert "all accumulation" in suggestion("gradient_accumulation_steps", TrainOptions)
    assert suggestion("lr", COMMANDS["chat"]) == "--help lists the options."


def test_no_other_tools_name_is_also_an_option():
    assert not _MEANT.keys() & {name for kind in COMMANDS.values() for name in kind.model_fields}


def test_predict_and_another_tools_command_list_theirs_too(cli):
    assert_lists(cli("predict", "--model", "m", "--json").json["error"], "--data is missing", "--output is missing")
    flags = "--model_name_or_path m --train_file d --output_dir o --do_train --colour 1 --lora_rnak 2 --patience 0"
    error = cli("train", *flags.split(), "--json").json["error"]
    assert_lists(error, "--colour cannot be", "--lora_rnak cannot be", "--patience is '0'")
