"""Users' DeepSpeed and accelerate files, and plans for several devices."""

import json
import logging
import math
import os

import pytest
import torch
import yaml

import glmtune
from glmtune.builders.engine_settings import resolve_engine
from glmtune.builders.pinned_settings import keep_release_1_settings
from glmtune.core.config.options import TrainOptions
from glmtune.core.system.sizes import GIB

from support import many, runs

FILES = {
    "chatglm_zero2": (2, False),
    "zero2_offload": (2, True),
    "lora_zero3_offload": (3, True),
    "glm10b_zero2": (2, True),
}


def settled(**options):
    return resolve_engine(TrainOptions(data="unread", **options))


def test_each_published_file_trains_to_the_one_process_result(shared, llama, data, tmp_path):
    job = {"model": llama, "data": data, "max_steps": 2, "batch_size": 4, "learning_rate": 0.01}
    job |= {"adam_epsilon": 1e-3, "adam_beta2": 0.999, "weight_decay": 0}
    jobs = [job | {"deepspeed": shared / "configs" / f"{name}.json", "output": tmp_path / name} for name in FILES]
    many.run_jobs(2, [("train", each) for each in jobs], tmp_path)
    glmtune.train(**job, output=tmp_path / "alone")
    for name, (stage, offload) in FILES.items():
        many.assert_close_run(tmp_path / name, tmp_path / "alone")
        record = (tmp_path / name / "run.yaml").read_text()
        assert f"    zero_stage: {stage}\n    offload: {str(offload).lower()}" in record


def test_options_override_a_file_which_fills_the_rest(shared, caplog):
    path = shared / "configs" / "glm10b_zero2.json"
    with caplog.at_level(logging.INFO):
        options = settled(deepspeed=path, nproc=4, learning_rate=1e-3)
    assert (options.engine, options.batch_size, options.learning_rate, options.dtype) == ("deepspeed", 16, 1e-3, "auto")
    for words in ("--learning-rate 0.001 overrides", "--batch-size 16", "float32 overrides the float16"):
        assert words in caplog.text
    assert settled(deepspeed=path, nproc=4, device="cuda").dtype == "float16"
    assert settled(deepspeed=path, nproc=4, tensor_parallel=2).batch_size == 8


def test_a_missing_file_is_named_with_the_file_that_named_it(cli, shared, tmp_path):
    path = shared / "configs" / "accelerate_missing_path.yaml"
    outcome = cli("train", "--model", "m", "--data", "d", "--output", tmp_path, "--accelerate-config", path)
    assert (
        outcome.status == 2 and str(path) in outcome.err and "someone-elses-folder/deepspeed_config.json" in outcome.err
    )


def test_accelerate_files_and_its_launcher(tmp_path, monkeypatch):
    path = tmp_path / "accelerate.yaml"
    path.write_text("distributed_type: FSDP\nnum_processes: 4\nfsdp_config: {fsdp_offload_params: true}\n")
    options = settled(accelerate_config=path, nproc=2)
    assert (options.engine, options.nproc, options.offload) == ("fsdp", 2, True)
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    path.write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {deepspeed_config_file: zero.json}\n"
    )
    assert settled(accelerate_config=path).zero_stage == 3
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "1")
    assert (settled().engine, settled().zero_stage) == ("deepspeed", 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, "its optimizer is Lamb"),
        ({"scheduler": {"type": "OneCycle"}}, "schedule of its own"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"stage": 7}}, "--zero-stage is 7"),
        ({"fp16": True}, "cannot be honoured"),
    ],
)
def test_an_unsupported_setting_is_refused(content, message, tmp_path):
    (path := tmp_path / "zero.json").write_text(json.dumps(content))
    with pytest.raises(glmtune.InputError, match=f"{path}.*{message}"):
        settled(deepspeed=path, nproc=2)


def test_the_plan_shards_and_offloads_only_as_far_as_it_must(shared):
    job = {"model": shared / "reference" / "glm-10b-chinese" / "published", "device": "cuda", "max_length": 256}
    job |= {"memory_limit": "24GiB", "nproc": 4}
    lora, full = glmtune.plan(**job), glmtune.plan(**job, method="full")
    assert (lora["fits"], lora["plan"]["layout"]["engine"]) == (True, "ddp")
    assert full["fits"] and {"engine": "fsdp", "offload": True}.items() <= full["plan"]["layout"].items()
    assert full["host_bytes"] > 16 * full["trainable_parameters"]
    for engine in ({"engine": "fsdp"}, {"zero_stage": 3}, {"tensor_parallel": 4}):
        answer = glmtune.plan(**job, **engine)
        assert 4.5 * GIB < answer["phases"]["save"]["weights"] < 5.5 * GIB
        assert answer["trainable_parameters"] == lora["trainable_parameters"]


def test_accelerates_gpu_ids_choose_the_gpus_unless_a_scheduler_has(tmp_path, monkeypatch, caplog):
    path = tmp_path / "accelerate.yaml"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    cases = [("2,3", None, "2,3"), ("0", None, "0"), ("[1, 2]", "0,1,2", "1,2"), ("all", None, None), ("0", "5", "5")]
    for written, before, after in cases:
        path.write_text(f"distributed_type: MULTI_GPU\ngpu_ids: {written}\n")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", before) if before else monkeypatch.delenv(
            "CUDA_VISIBLE_DEVICES", False
        )
        settled(accelerate_config=path)
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == after
    assert "CUDA_VISIBLE_DEVICES=5 overrides" in caplog.text


def test_full_precision_and_clipping_are_honoured(tmp_path, monkeypatch):
    path, zero = tmp_path / "accelerate.yaml", tmp_path / "zero.json"
    for written in ("no", "'no'"):
        path.write_text(f"mixed_precision: {written}\n")
        assert settled(accelerate_config=path, device="cuda").dtype == "float32"
    assert settled(accelerate_config=path, device="cuda", dtype="bfloat16").dtype == "bfloat16"
    for other, dtype in (
        ({}, "float32"),
        ({"bf16": {"enabled": "auto"}}, "auto"),
        ({"bfloat16": {"enabled": True}}, "bfloat16"),
    ):
        zero.write_text(json.dumps({"fp16": {"enabled": False}} | other))
        assert settled(deepspeed=zero, device="cuda", nproc=2).dtype == dtype
    for name, value in {"USE_DEEPSPEED": "true", "MIXED_PRECISION": "no", "GRADIENT_CLIPPING": "0.25"}.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    assert (settled(device="cuda").dtype, settled().max_grad_norm) == ("float32", 0.25)
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(zero))
    assert settled(device="cuda").dtype == "bfloat16"


def test_what_is_not_honoured_is_named(tmp_path, caplog):
    path, zero = tmp_path / "accelerate.yaml", tmp_path / "zero.json"
    path.write_text(
        "distributed_type: DEEPSPEED\nmixed_precision: fp8\ndebug: false\nsame_network: true\n"
        "dynamo_config: {dynamo_backend: INDUCTOR}\ndeepspeed_config: {gradient_accumulation_steps: 4}\n"
    )
    optimizer, scheduler = {"type": "Adam", "params": {"adam_w_mode": False}}, {"type": "WarmupLR"}
    zero.write_text(json.dumps({"optimizer": optimizer, "scheduler": scheduler, "fp16": {"loss_scale": 128}}))
    with caplog.at_level(logging.INFO):
        settled(accelerate_config=path)
        settled(deepspeed=zero)
    assert "not used: dynamo_backend, gradient_accumulation_steps, mixed_precision: fp8." in caplog.text
    for words in ("adam_w_mode is false", "without warmup_num_steps DeepSpeed would take 1000", "fp16.loss_scale"):
        assert words in caplog.text


def test_deepspeed_warms_up_logarithmically_and_a_run_of_release_1_stays_linear(llama, data, tmp_path):
    settings = {"warmup_num_steps": 4, "warmup_max_lr": 0.01}
    (path := tmp_path / "zero.json").write_text(json.dumps({"scheduler": {"type": "WarmupLR", "params": settings}}))
    job = {"model": llama, "data": data, "batch_size": 1, "deepspeed": path, "sample_replies": 0}
    glmtune.train(**job, max_steps=5, output=tmp_path / "log")
    rates = [row["learning_rate"] for row in runs.logged(tmp_path / "log")]
    assert rates == pytest.approx([0.005, 0.01 * math.log(3) / math.log(4), 0.01, 0.01, 0.01])

    glmtune.train(**job, warmup_shape="linear", max_steps=1, output=(old := tmp_path / "old"))
    record = yaml.safe_load((old / "run.yaml").read_text())
    (old / "run.yaml").write_text(yaml.safe_dump({key: record[key] for key in record if key != "warmup_shape"}))
    for steps in (2, 3):
        glmtune.train(**job, max_steps=steps, output=old)
    assert [row["learning_rate"] for row in runs.logged(old)] == pytest.approx([0.0025, 0.005, 0.0075])


def test_a_run_of_release_1_keeps_its_clipping_under_accelerate_launch(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_GRADIENT_CLIPPING", "0.25")
    assert keep_release_1_settings(settled(), {"max_grad_norm": 1.0}).max_grad_norm == 1.0
    assert keep_release_1_settings(settled(), {"max_grad_norm": 1.0, "thinking": "auto"}).max_grad_norm == 0.25


@pytest.mark.parametrize(
    ("flag", "content"),
    [
        ("--deepspeed", '{"train_batch_size": Infinity}'),
        (
            "--accelerate-config",
            f"distributed_type: DEEPSPEED\ndeepspeed_config: {{deepspeed_config_file: {'a' * 300}}}",
        ),
    ],
    ids=["infinity", "long name"],
)
def test_an_absurd_value_is_refused_with_its_file(cli, llama, data, flag, content, tmp_path):
    (tmp_path / "settings").write_text(content)
    outcome = cli("plan", "--model", llama, "--data", data, flag, tmp_path / "settings")
    assert outcome.status == 2 and str(tmp_path / "settings") in outcome.err
