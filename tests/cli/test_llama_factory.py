"""LLaMA-Factory's files: its own examples, each key's meaning, and the refusals."""

import json
import math
import shlex
import shutil

import pytest
import torch
import transformers
import yaml

import glmtune
from glmtune.cli.compat.llama_factory import keys, untranslated
from glmtune.cli.compat.translate import checked_jobs, translate
from glmtune.cli.parser import parse
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import COMMANDS
from glmtune.training.schedule import Schedule

from support import runs, tiny

SHORTER = "max_samples=4", "cutoff_len=96", "num_train_epochs=2", "gradient_accumulation_steps=4"
DPO = {"stage": "dpo", "dataset": "pairs"}


@pytest.fixture
def example(shared, model_folder, tmp_path, monkeypatch):
    """Copy one of its examples into the working folder, with the model and the data folder changed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(shared / "data")

    def copy(name):
        text = (shared / "configs" / "llamafactory" / f"{name}.yaml").read_text()
        path = tmp_path / f"{name.replace('/', '-')}.yaml"
        path.write_text(text.replace("Qwen/Qwen3-4B-Instruct-2507", str(model_folder("qwen3"))))
        return path

    return copy


@pytest.fixture
def job(llama, tmp_path, monkeypatch):
    """Write a file with these keys beside the least that a job needs."""
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "data").mkdir()
    tiny.write_jsonl(data / "a.jsonl", [{"instruction": r["prompt"], "output": r["response"]} for r in tiny.records(8)])
    plain = {"file_name": "a.jsonl"}
    entries = {"a": plain, "b": plain, "pairs": plain | {"ranking": True}, "hub": {"hf_hub_url": "o/n"}}
    entries["labels"] = plain | {"columns": {"kto_tag": "good"}}
    (data / "dataset_info.json").write_text(json.dumps(entries))

    def write(name="job.yaml", **given):
        least = {"model_name_or_path": str(llama), "do_train": True, "dataset": "a", "output_dir": "out"}
        (tmp_path / name).write_text(yaml.safe_dump(least | given, sort_keys=False))
        return name

    return write


def options_of(*arguments):
    return checked_jobs(translate([str(each) for each in arguments]))[0][1]


def printed(text):
    return [shlex.split(line)[1:] for line in text.partition("This amounts to:\n")[2].splitlines() if line[:2] == "  "]


def test_its_examples_train_chat_and_export_in_a_chain(cli, example, tmp_path):
    training = example("train_lora/qwen3_lora_sft")
    trained = cli("train", training, *SHORTER)
    assert trained.status == 0, trained.err
    assert "trust_remote_code" in trained.err.partition("No longer needed:")[2].partition("\n")[0]
    run = tmp_path / "saves/qwen3-4b/lora/sft"
    assert len(runs.losses(run)) == 4  # Four records of each of two data sets, twice, in steps of four.

    [pasted] = printed(trained.err)
    assert cli(*pasted, "--output", "again").status == 0
    runs.assert_same_run(tmp_path / "again", run)

    ask = "--prompt", "why", "max_new_tokens=6", "do_sample=false", "--json"
    chats = [cli("chat", file, *ask) for file in (example("inference/qwen3_lora_sft"), training)]
    assert [str(run.relative_to(tmp_path) / "final") in each.err for each in chats] == [True, True]
    assert cli("export", example("merge_lora/qwen3_lora_sft")).status == 0
    merged = glmtune.chat(model="saves/qwen3_sft_merged", prompt="why", max_new_tokens=6)
    assert chats[0].json == chats[1].json == merged

    scored = cli("eval", training, "eval_dataset=identity", "max_samples=3", "--json").json
    native = {"data": "data/dataset_info.json:identity", "max_samples": 3, "max_length": 96, "train_on_turn_end": True}
    assert scored["loss"] == glmtune.evaluate(adapter=run / "final", **native)["loss"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train_lora/qwen3_lora_pretrain", {"task": "pretrain", "cross_document_attention": True}),
        ("train_lora/qwen3_lora_dpo", {"task": "dpo", "beta": 0.1, "learning_rate": 5e-6}),
        ("train_lora/qwen3_lora_kto", {"task": "kto", "beta": 0.1}),
        ("train_qlora/qwen3_lora_sft_otfq", {"task": "sft", "quantize": "nf4"}),
    ],
)
def test_its_other_examples_train(cli, example, tmp_path, name, expected):
    outcome = cli("train", example(name), *SHORTER, "max_steps=2")
    assert outcome.status == 0, outcome.err
    [run] = tmp_path.glob("saves/*/*/*")
    assert expected.items() <= yaml.safe_load((run / "run.yaml").read_text()).items()
    assert [math.isfinite(loss) for loss in runs.losses(run)] == [True, True]


def test_its_defaults_hold(job):
    options = options_of("train", job(lora_rank=4))
    assert (options.lora_alpha, options.learning_rate, options.epochs, options.batch_size) == (8, 5e-5, 3, 8)
    assert (options.schedule, options.warmup_steps, options.max_length, options.seed) == ("linear", 0, 2048, 42)
    assert (options.keep_checkpoints, options.save_steps, options.overwrite) == (0, 500, False)
    chat = options_of("chat", job(do_train=None, dataset=None))
    assert (chat.temperature, chat.top_p, chat.top_k, chat.max_new_tokens) == (0.95, 0.7, 50, 1024)


@pytest.mark.parametrize(
    ("given", "more", "expected"),
    [
        ({"lora_rank": 4}, "lora_rank=32", {"lora_rank": 32, "lora_alpha": 64}),
        ({"lora_rank": 4}, "--lora-rank 16", {"lora_rank": 16, "lora_alpha": 32}),
        ({"lora_target": "q_proj, v_proj", "use_dora": True}, "", {"lora_targets": ["q_proj", "v_proj"], "dora": True}),
        ({"resize_vocab": True}, "", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ({"resize_vocab": True, "additional_target": "norm, lm_head"}, "", {"modules_to_save": ["norm", "lm_head"]}),
        ({"finetuning_type": "freeze"}, "", {"method": "freeze", "trainable_layers": 2}),
        ({"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}, "--nproc 2", {"batch_size": 12}),
        ({"max_steps": 5, "num_train_epochs": 2}, "", {"max_steps": 5, "epochs": None}),
        ({"num_train_epochs": 2}, "--max-steps 7 --no-shuffle", {"max_steps": 7, "epochs": None, "shuffle": False}),
        (
            {"val_size": 0.25, "eval_strategy": "steps", "logging_steps": 3},
            "",
            {"eval_fraction": 0.25, "eval_steps": 3},
        ),
        ({"val_size": 3}, "", {"eval_size": 3}),
        ({"val_size": 3}, "--eval-data x.json", {"eval_size": None, "eval_data": ["x.json"]}),
        ({"dataset": "a,b", "mix_strategy": "interleave_over"}, "", {"data_weights": [1, 1], "mix_epoch": "all"}),
        ({"mix_strategy": "interleave_under"}, "dataset=a,b interleave_probs=0.9,0.1", {"data_weights": [0.9, 0.1]}),
        ({"dataset": "o/n", "dataset_dir": "ONLINE"}, "", {"data": ["hf:o/n"]}),
        ({"stage": "pt", "packing": False}, "", {"task": "sft", "text_column": "text"}),
        ({"stage": "dpo", "dataset": "pairs", "pref_loss": "simpo"}, "", {"task": "simpo", "beta": 0.1}),
        ({"stage": "dpo", "dataset": "pairs", "pref_loss": "orpo"}, "pref_beta=0.3", {"task": "orpo", "beta": 0.3}),
        ({"stage": "kto", "dataset": "labels", "kto_rejected_weight": 2}, "", {"undesirable_weight": 2}),
        ({"stage": "kto", "dataset": "labels", "lora_dropout": 0.1}, "", {"lora_dropout": 0, "reference": None}),
        (DPO | {"adapter_name_or_path": "sft"}, "model_name_or_path=base", {"reference": "base"}),
        (DPO | {"adapter_name_or_path": "sft"}, "--reference sft", {"reference": "sft"}),
        (DPO | {"adapter_name_or_path": "sft", "pref_loss": "orpo"}, "", {"reference": None}),
        (DPO | {"ref_model": "other"}, "", {"reference": "other"}),
        (DPO | {"ref_model": "m", "ref_model_adapters": "sft"}, "model_name_or_path=m", {"reference": "sft"}),
        ({"packing": True, "loraplus_lr_ratio": 16}, "", {"pack_examples": True, "lora_plus_ratio": 16}),
        ({"neat_packing": True, "packing": False}, "", {"pack_examples": True}),
        ({"stage": "orpo", "dataset": "pairs", "orpo_beta": 0.2, "split": "train"}, "", {"task": "orpo", "beta": 0.2}),
        ({"val_size": 2, "evaluation_strategy": "steps", "eval_steps": 7}, "visual_inputs=false", {"eval_steps": 7}),
        ({"max_samples": "1e5", "learning_rate": "1e-4"}, "", {"max_samples": 100_000, "learning_rate": 1e-4}),
        ({"deepspeed": "", "resume_from_checkpoint": "", "default_system": ""}, "", {"deepspeed": None, "system": ""}),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": '{"min_lr_rate": 0.1}'},
            "",
            {"final_rate_ratio": 0.1},
        ),
        (
            {"eval_dataset": "b", "load_best_model_at_end": True, "metric_for_best_model": "eval_b_loss"},
            "",
            {"keep_best": True},
        ),
        ({"template": "qwen3"}, "", {"template": "llamafactory:qwen3", "thinking": "on"}),
        ({"template": "qwen3", "enable_thinking": None}, "", {"thinking": "auto"}),
        ({"template": "qwen3"}, "enable_thinking=false 'default_system=a: b'", {"thinking": "off", "system": "a: b"}),
        ({"mask_history": True}, "--system a=b", {"mask_history": True, "system": "a=b"}),
        ({"bf16": True, "optim": "paged_adamw_8bit"}, "", {"dtype": "auto", "optimizer": "adamw-8bit"}),
        ({"bf16": True, "device": "cuda"}, "", {"dtype": "bfloat16"}),
        ({"use_swanlab": True, "report_to": "tensorboard"}, "", {"swanlab": "llamafactory", "tensorboard": True}),
        ({"overwrite_output_dir": True}, "--output_dir other", {"overwrite": True, "output": "other"}),
        ({"overwrite_output_dir": True, "resume_from_checkpoint": True}, "", {"overwrite": False}),
    ],
)
def test_a_key_becomes_options_and_the_printed_command_has_them_all(job, caplog, given, more, expected):
    with caplog.at_level("INFO", "glmtune"):
        options = options_of("train", job(**given), *shlex.split(more))
    assert {name: getattr(options, name) for name in expected} == expected
    call = parse(printed(caplog.text)[0])
    assert command_options(COMMANDS["train"], call.config, call.given) == options


def test_the_keys_may_be_flags_or_python_arguments(job, llama):
    flags = "--model_name_or_path", llama, "--stage", "sft", "--do_train", "True", "--dataset", "a"
    as_flags = options_of("train", *flags, "--output_dir", "out", "--template", "qwen", "--max_steps", "-1")
    assert as_flags == options_of("train", job(template="qwen"))
    assert glmtune.inspect(job(), dataset="a,b", max_samples=3)["examples"] == 6


@pytest.mark.parametrize(
    "given",
    [
        {"lr_scheduler_type": "cosine", "warmup_ratio": 0.11},
        {"lr_scheduler_type": "linear", "warmup_steps": 4},
        {"lr_scheduler_type": "constant", "warmup_steps": 4},
        {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 4},
        {"lr_scheduler_type": "polynomial"},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}, "warmup_steps": 2},
    ],
)
def test_each_step_has_the_trainers_learning_rate(job, given):
    schedule = Schedule(options_of("train", job(max_steps=20, **given)), 8)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=5e-5)
    warmup = given.get("warmup_steps") or math.ceil(20 * given.get("warmup_ratio", 0))
    theirs = transformers.get_scheduler(
        given["lr_scheduler_type"], optimizer, warmup, 20, given.get("lr_scheduler_kwargs")
    )
    for step in range(1, 21):
        assert schedule.learning_rate(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-9, abs=0)
        optimizer.step()
        theirs.step()


def test_all_refusals_come_together_with_their_lines(cli, job, tmp_path):
    wrong = {"use_galore": True, "lora_rnak": 4, "cutoff_len": -1, "use_muon": True, "template": "qwen3_nothnk"}
    wrong |= {"dataset": "a,pairs,absent", "optim": "sgd", "hf_hub_token": "hf_secret"}
    outcome = cli("train", job(**wrong, use_badam=False), "neftune_noise_alpha=5", "--seed", "x", "--epocs", "2")
    assert (outcome.status, (tmp_path / "out").exists()) == (2, False)
    assert "The options have 12 mistakes" in outcome.err
    for part in (
        "job.yaml:5: use_galore",
        "lora_rank?",
        "qwen3_nothink?",
        "stage: dpo",
        "absent",
        "NEFTune",
        "--epochs",
    ):
        assert part in outcome.err
    assert "hf_secret" not in outcome.err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stage": "ppo"}, "grpo"),
        ({"stage": "dpo", "dataset": "pairs", "pref_loss": "ipo"}, "no ipo loss"),
        (DPO | {"ref_model": "other", "ref_model_adapters": "sft"}, "Merge them"),
        (DPO | {"ref_model": "other", "quantization_bit": 4}, "ref_model_quantization_bit"),
        ({"dataset": "a,b", "mix_strategy": "interleave_over", "packing": True}, "concat"),
        ({"val_size": 2, "metric_for_best_model": "eval_accuracy"}, "lowest loss"),
        ({"stage": "kto"}, "Use stage: sft"),
        ({"adapter_name_or_path": "one,two"}, "one adapter"),
        ({"dataset": "hub", "streaming": True}, "downloaded whole"),
        ({"dataset_dir": "elsewhere"}, "dataset_dir=FOLDER"),
        ({"quantization_bit": 3}, "in 3 bits"),
        ({"resume_from_checkpoint": "old/checkpoint-5"}, "adapter_name_or_path"),
        ({"do_train": False}, "nothing to do"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, job, given, message):
    outcome = cli("train", job(**given))
    assert (outcome.status, message in outcome.err, "mistakes" in outcome.err) == (2, True, False), outcome.err


def test_an_older_files_pairs_are_lists_in_the_response_column(job, tmp_path):
    old = {"instruction": "why", "input": "", "output": ["the cat", "a mat"]}
    seen = []
    for record in (old, {"instruction": "why", "chosen": "the cat", "rejected": "a mat"}):
        tiny.write_jsonl(tmp_path / "data" / "a.jsonl", [record])
        seen.append(glmtune.inspect(job(**DPO))["rows"])
    assert seen[0] == seen[1] and [row["reply"] for row in seen[0]] == ["chosen", "rejected"]


def test_no_key_is_in_two_tables():
    tables = keys.TRANSLATED, untranslated.UNNEEDED, untranslated.REFUSED
    assert len({key for table in tables for key in table}) == sum(map(len, tables))


def test_a_stray_key_does_not_turn_a_native_file_into_one_of_its(cli, job, llama):
    outcome = cli("train", job(data="data/a.jsonl"))
    assert (outcome.status, "unknown key model_name_or_path" in outcome.err) == (2, True)


def test_a_run_resumes_and_its_checkpoints_keep_their_names(cli, job, tmp_path):
    file = job(lr_scheduler_type="constant", save_steps=1, per_device_train_batch_size=2)
    assert cli("train", file, "max_steps=1").status == 0
    longer = cli("train", file, "max_steps=2", "resume_from_checkpoint=out/checkpoint-1", "overwrite_output_dir=true")
    assert "Resuming after step 1" in longer.err
    chosen = options_of("chat", file, "adapter_name_or_path=out/checkpoint-1")
    assert chosen.adapter == str(tmp_path.joinpath("out", "checkpoints", "step-000001").relative_to(tmp_path))
    going_on = options_of("train", job(adapter_name_or_path="out", lora_rank=64, output_dir="next"))
    assert "lora_rank" not in going_on.model_fields_set

    shutil.rmtree(tmp_path / "out")
    (theirs := tmp_path / "out" / "checkpoint-5").mkdir(parents=True)
    (theirs / "trainer_state.json").write_text("{}")
    assert "cannot resume" in cli("train", job()).err


@pytest.mark.parametrize(("saved", "option"), [("adapter_config.json", "adapter"), ("config.json", "model")])
def test_a_training_file_finds_the_result_that_it_left_itself(job, tmp_path, saved, option):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / saved).write_text("{}")
    for command in (["chat"], ["export", "export_dir=merged"], ["eval", "eval_dataset=b"]):
        assert getattr(options_of(command[0], job(), *command[1:]), option) == "out"


def test_a_json_file_may_have_tabs_and_escapes(job, tmp_path):
    system = "你好 😀 \\ud83d\\ude00\t"
    values = yaml.safe_load((tmp_path / job(default_system=system, learning_rate=1e-5)).read_text())
    (tmp_path / "job.json").write_text(json.dumps(values, indent="\t"))
    assert options_of("train", "job.json") == options_of("train", "job.yaml")
    assert options_of("train", "job.json").system == system


def test_freeze_trains_only_the_last_layers_and_predictions_follow(job, llama, tmp_path):
    given = {"finetuning_type": "freeze", "freeze_trainable_layers": 1, "max_steps": 1, "max_samples": 2}
    given |= {"eval_dataset": "b", "do_predict": True, "predict_with_generate": True, "max_new_tokens": 3}
    result = glmtune.train(job(**given))
    before = transformers.AutoModelForCausalLM.from_pretrained(llama)
    changed = [
        name for name, new in runs.final_weights(tmp_path / "out").items() if new.ne(before.state_dict()[name]).any()
    ]
    assert changed and all(f".layers.{before.config.num_hidden_layers - 1}." in name for name in changed)
    assert result["evaluations"][0]["loss"] == pytest.approx(result["eval_loss"])
    assert len(tiny.read_jsonl(tmp_path / "out" / "generated_predictions.jsonl")) == 2
    again = glmtune.train(job("predict.yaml", **given, do_train=False, model_name_or_path="out", output_dir="scores"))
    assert again["loss"] == result["evaluations"][0]["loss"]
