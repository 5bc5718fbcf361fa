"""Other tools' command lines, with only the program's name changed."""

import json
import re
import shlex

import pytest
import yaml

from glmtune.cli.compat.translate import translate

from support import build, runs, tiny

PTUNING = (
    "train --do_train --train_file {data} --prompt_column content --response_column summary --overwrite_cache "
    "--model_name_or_path {model} --output_dir {out} --overwrite_output_dir --max_source_length 64 "
    "--max_target_length 64 --per_device_train_batch_size 1 --gradient_accumulation_steps 16 --predict_with_generate "
    "--max_steps 20 --logging_steps 10 --save_steps 10 --learning_rate 2e-2 --pre_seq_len 128 --quantization_bit 4"
)
GLM = (
    "train --deepspeed --deepspeed_config {config} --finetune --experiment-name first --task customization "
    "--data-dir {data} --save {out} --checkpoint-activations --num-workers 1 --no-load-lr-scheduler --block-lm "
    "--cloze-eval --task-mask --num-layers 3 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 1024 "
    "--tokenizer-type ChineseSPTokenizer --load-pretrained {model} --epochs 2 --lr 1e-5 --lr-decay-style linear "
    "--warmup 0.06 --label-smoothing 0.1 --save-interval 10000 --log-interval 50 --eval-interval 1000 "
    "--eval-iters 100 --eval-epoch 2 --src-seq-length 512 --tgt-seq-length 8 --min-tgt-length 5 "
    "--length-penalty 0.7 --no-repeat-ngram-size 3 --num-beams 5 --select-topk --eval-batch-size 1 --fp16 "
    "--model-parallel-size 2 --overwrite"
)


def words(command, **paths):
    return shlex.split(command.format(**{name: shlex.quote(str(path)) for name, path in paths.items()}))


def recorded(run):
    return yaml.safe_load((run / "run.yaml").read_text(encoding="utf-8"))


def commands(text):
    return translate(shlex.split(text)).commands


@pytest.fixture
def adgen(tmp_path):
    return tiny.write_jsonl(
        tmp_path / "adgen.json", [{"content": r["prompt"], "summary": r["response"]} for r in tiny.records(6)]
    )


def test_the_official_ptuning_recipe(cli, shared, tmp_path):
    paths = {"data": shared / "data" / "adgen_dev.json", "model": shared / "reference" / "chatglm-6b" / "model"}
    outcome = cli(*words(PTUNING, **paths, out=tmp_path))
    assert outcome.status == 0
    wanted = {"method": "ptuning", "prefix_length": 128, "quantize": "int4", "batch_size": 16, "max_length": 128}
    assert wanted.items() <= recorded(tmp_path).items()
    assert runs.checkpoints(tmp_path) == ["step-000010", "step-000020"]
    [unneeded] = [line for line in outcome.err.splitlines() if "No longer needed" in line]
    assert "--overwrite_cache" in unneeded and "--logging_steps" in unneeded


def test_the_printed_command_is_the_same_run_and_the_scoring_script_finds_it(cli, model_folder, adgen, tmp_path):
    paths = {"data": adgen, "model": model_folder("chatglm"), "out": tmp_path / "a b"}
    said = cli(*words(PTUNING, **paths), "--source_prefix", "why; $HOME", "--prefix_projection", "True").err
    [native] = [line for line in said.splitlines() if line.startswith("  glmtune train")]
    assert cli(*shlex.split(native)[1:], "--output", tmp_path / "native").status == 0
    runs.assert_same_run(tmp_path / "native", paths["out"])
    assert recorded(paths["out"])["prefix_projection"] is True

    scoring = (
        "eval --do_predict --validation_file {data} --test_file {data} --overwrite_cache --prompt_column content "
        "--response_column summary --model_name_or_path {model} --ptuning_checkpoint {checkpoint} --output_dir {out} "
        "--overwrite_output_dir --max_source_length 64 --max_target_length 8 --per_device_eval_batch_size 1 "
        "--predict_with_generate --pre_seq_len 128 --quantization_bit 4 --json"
    )
    result = cli(*words(scoring, **paths, checkpoint=paths["out"] / "checkpoint-20")).json
    native = cli("eval", "--adapter", paths["out"] / "final", "--data", adgen, "--quantize", "int4", "--json").json
    assert result["loss"] == native["loss"]
    assert len(tiny.read_jsonl(paths["out"] / "generated_predictions.txt")) == 6
    shown = cli("inspect", "--adapter", paths["out"] / "final", "--data", adgen, "--json").json["rows"][0]["spans"]
    assert shown[0]["text"].startswith("why; $HOMEthe")


def test_train_eval_and_predict_in_one_command(cli, model_folder, adgen, tmp_path):
    command = (
        "train --do_train --do_eval --do_predict --train_file {data} --validation_file {data} --test_file {data} "
        "--model_name_or_path {model} --output_dir {out} --num_train_epochs 1 --max_target_length 4 "
        "--predict_with_generate --local_rank=-1 --json"
    )
    result = cli(*words(command, data=adgen, model=model_folder("chatglm"), out=tmp_path / "run")).json
    assert recorded(tmp_path / "run")["method"] == "full"
    assert [each["loss"] for each in result["evaluations"]] == pytest.approx([result["eval_loss"]] * 2)


def test_chatglm_tuning(cli, model_folder, tmp_path):
    rows = [{"context": f"Instruction: {text}\nAnswer: ", "target": "cat"} for text in ("a", "dog " * 99, "why")]
    command = (
        "train --dataset_path {data} --lora_rank 4 --per_device_train_batch_size 6 --gradient_accumulation_steps 1 "
        "--max_steps 2 --save_steps 1000 --save_total_limit 2 --learning_rate 1e-4 --fp16 "
        "--remove_unused_columns false --logging_steps 50 --output_dir {out} --chatglm_path {model} "
        "--max_seq_length 80 --skip_overlength"
    )
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    assert cli(*words(command, data=data, model=model_folder("chatglm"), out=tmp_path / "run")).status == 0
    config = json.loads((tmp_path / "run" / "final" / "adapter_config.json").read_text())
    assert [config[key] for key in ("r", "lora_alpha", "target_modules")] == [4, 32, ["query_key_value"]]
    assert "d.jsonl:2: longer than --max-length 80" in (tmp_path / "run" / "data-report.txt").read_text()

    paths = {"data": data, "model": model_folder("chatglm"), "adapter": tmp_path / "run" / "final"}
    both = "--dataset_path {data} --chatglm_path {model} --adapter {adapter} --json"
    assert cli("eval", *words(both, **paths), "--lora_rank", 4).json["examples"] == 3
    assert cli("train", *words(both, **paths), "--output_dir", tmp_path / "more").json["steps"] == 3


def test_an_adapter_determines_the_method():
    for command in ("train --do_train --train_file d --ptuning_checkpoint a", "train --data-dir d --adapter a"):
        assert "method" not in commands(command)[0][1]


def test_an_old_checkpoint_never_shadows_a_new_one(cli, tmp_path):
    for name in ("checkpoint-2", "checkpoints/step-000002"):
        (tmp_path / name).mkdir(parents=True)
    assert "Both" in cli("eval", "--test_file", "t", "--ptuning_checkpoint", tmp_path / "checkpoint-2").err


def test_bad_test_data_is_refused_before_training(cli, model_folder, adgen, tmp_path):
    command = "train --do_train --do_predict --train_file {data} --test_file {test} --model {model} --output_dir {out}"
    test = tiny.write_jsonl(tmp_path / "test.json", [{"content": "a"}])
    assert cli(*words(command, data=adgen, test=test, model=model_folder("chatglm"), out=tmp_path / "run")).status == 2
    assert not (tmp_path / "run").exists()


def test_a_deepspeed_file_overrides_the_flags(tmp_path):
    config = tmp_path / "zero.json"
    settings = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 3, "fp16": {"enabled": False}}
    config.write_text(json.dumps(settings))
    [(_, options)] = commands(f"train --train_file d --per_device_train_batch_size 2 --fp16 --deepspeed {config}")
    assert (options["batch_size"], options["dtype"]) == (6, "float32")


def test_glms_recipe(cli, shared, tmp_path, monkeypatch):
    folder = shared / "reference" / "glm-10b-chinese"
    data = build.copy_of(folder / "customization", tmp_path / "data")
    for kind in ("source", "target"):
        for split in ("val", "test"):
            (data / f"{split}.{kind}").write_bytes((data / f"train.{kind}").read_bytes())
    build.copy_of(folder / "model", tmp_path / "chinese_sentencepiece")
    monkeypatch.chdir(tmp_path)
    paths = {"config": shared / "configs" / "glm10b_zero2.json", "model": folder / "megatron-mp2"}
    outcome = cli(*words(GLM, **paths, data=data, out="saved"), "--json")
    assert outcome.status == 0, outcome.err
    wanted = {
        "method": "full",
        "mask_token": "[sMASK]",
        "label_smoothing": 0.1,
        "learning_rate": 5e-6,
        "adam_beta2": 0.95,
    }
    assert wanted.items() <= recorded(tmp_path / "saved" / "first").items()
    assert re.search("overrides the flags, and sets .*--learning-rate 5e-06", outcome.err)
    assert outcome.json["evaluations"][0]["loss"] == pytest.approx(outcome.json["eval_loss"], abs=0.01)
    assert len(tiny.read_jsonl(tmp_path / "saved" / "first" / "test-predictions.jsonl")) == 5


def test_the_other_tools_defaults_apply_and_native_options_override_them():
    [(_, options)] = commands(
        "train --load-pretrained m --data-dir d --save s --batch-size 2 --gradient-accumulation-steps 3"
    )
    assert [options[key] for key in ("mask_token", "batch_size", "seed", "learning_rate")] == ["[MASK]", 6, 1234, 1e-4]
    [(_, options)] = commands("train --train_file d --model m --method lora --warmup_ratio 0.1 --no-recompute")
    assert [options.get(key) for key in ("method", "warmup_ratio", "warmup_steps", "recompute")] == [
        "lora",
        "0.1",
        None,
        False,
    ]
    assert translate(shlex.split("train --model m --data d --fp16 --lora_rank 4")) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--do_train --max_train_samples 5", "--max_train_samples cannot be honoured"),
        ("--do_train --pre_seq_lne 5", "--pre_seq_lne cannot be honoured"),
        ("--do_train --quantization_bit 3", "--quantization_bit cannot be honoured"),
        ("--do_train --pre_seq_len 8 --lora_rank 8", "Give one of them"),
        ("--do_train --max_source_length many", "--max_source_length is 'many'"),
        ("--do_train --deepspeed missing.json", "--deepspeed missing.json: no such file"),
        ("--do_train --do_eval", "--do_eval needs --validation_file"),
        (
            f"--do_train --do_predict --model_name_or_path m --output_dir o --train_file {__file__} "
            "--test_file typo.json",
            "typo.json: no such file",
        ),
        ("--do_train False --train_file d", "nothing to do"),
        ("--do_predict --test_file t --pre_seq_len 8", "no adapter is named"),
        ("--data-dir d --no-block-position", "--no-block-position cannot be honoured"),
        ("--data-dir d --task cnn_dm", "only customization"),
        ("--data-dir d --lr-decay-style exponential", "no exponential schedule"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, flags, message):
    outcome = cli("train", *flags.split())
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_a_batch_size_is_for_each_replica(monkeypatch):
    [(_, options)] = commands("train --train_file d --per_device_train_batch_size 2 --nproc 4")
    assert (options["batch_size"], options["nproc"]) == (8, 4)
    for name, value in (("WORLD_SIZE", "4"), ("RANK", "0")):
        monkeypatch.setenv(name, value)
    [(_, options)] = commands("train --load-pretrained m --data-dir d --batch-size 3 --model-parallel-size 2")
    assert (options["batch_size"], options["tensor_parallel"]) == (6, 2)
