"""Every engine gives the losses, gradient norms and weights of one process. `--whole-table` runs every cell."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import glmtune

from support import build, many, runs, tiny

ENGINES = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    "fsdp-offload": {"engine": "fsdp", "offload": True},
    "tp": {"tensor_parallel": 2},
    **{f"zero{stage}": {"zero_stage": stage} for stage in range(4)},
    **{f"zero{stage}-offload": {"zero_stage": stage, "offload": True} for stage in (1, 2, 3)},
    "tp-fsdp": {"tensor_parallel": 2, "engine": "fsdp"},
    "tp-ddp": {"tensor_parallel": 2, "engine": "ddp"},
    "tp4": {"tensor_parallel": 4},
}
ON_FOUR = ("tp-fsdp", "tp-ddp", "tp4")
FAMILIES = ("chatglm", "glm10b", "llama")
METHODS = ("lora", "ptuning", "full")
# A gradient's last bit can tip a moment into the next of its 256 values. Small betas keep that from showing.
EIGHT_BITS = {"method": "full", "optimizer": "adamw-8bit", "adam_beta1": 0.02, "adam_beta2": 0.02}
MORE = {"int4": {"quantize": "int4"}, "8bit": EIGHT_BITS}
MORE |= {"checkpointed": {"method": "ptuning", "prefix_length": 5, "recompute": True}}
# Each engine meets each method and each family, and each method each family.
COVERING = [
    (engine, FAMILIES[(row + column) % 3], METHODS[column])
    for row, engine in enumerate(("fsdp", "tp", "zero3", "tp-fsdp"))
    for column in range(3)
] + [
    *[("ddp", "llama", "8bit"), ("ddp", "chatglm", "int4"), ("fsdp-offload", "llama", "projected")],
    *[("zero0", "chatglm", "lora"), ("zero1", "glm10b", "ptuning"), ("zero2-offload", "llama", "full")],
    *[("zero2", "llama", "int4"), ("zero3-offload", "chatglm", "dora"), ("zero3", "llama", "checkpointed")],
    *[("fsdp", "gpt2", "dora"), ("fsdp", "llama", "freeze"), ("fsdp", "chatglm", "checkpointed")],
    *[("tp", "glm", "dora"), ("tp", "glm10b", "dora"), ("tp", "qwen3", "full")],
    *[("tp4", "glm", "full"), ("tp4", "llama", "checkpointed"), ("tp-ddp", "qwen2", "lora")],
]
WHOLE = [
    *itertools.product([name for name in ENGINES if name != "tp4"], FAMILIES, METHODS),
    *itertools.product(ENGINES, ["llama"], ["dora", "projected", "freeze", "checkpointed"]),
    *itertools.product(["ddp", "zero0", "zero1", "zero2", "zero2-offload"], ["chatglm"], ["int4"]),
    *itertools.product(
        ["tp"], ["mistral", "qwen2", "glm", "glm4", "gemma", "gemma2", "gemma3_text", "granite"], ["full"]
    ),
]


def cells(config):
    return list(dict.fromkeys(COVERING + (WHOLE if config.getoption("--whole-table") else [])))


def pytest_generate_tests(metafunc):
    if "cell" in metafunc.fixturenames:
        metafunc.parametrize("cell", cells(metafunc.config), ids="-".join)


def recipe(model, method, data):
    """A job in which some steps are clipped, and an epoch's last has one example, so that a rank is idle.

    A large epsilon keeps AdamW from turning the rounding in a gradient near zero into a whole step.
    """
    job = {"model": model, "data": data, "eval_data": data, "batch_size": 4, "max_steps": 4, "eval_steps": 2}
    job |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "label_smoothing": 0.1}
    job |= {"sample_replies": 1, "sample_tokens": 3}  # Under sharding they must be asked for.
    job["prompt_prefix"] = "the red cat sat under the tree " * 2  # So that causal examples share a prefix.
    return job | {"micro_batch_tokens": 60, "loss_chunk_tokens": 5, "device": "cpu"} | (build.METHODS | MORE)[method]


@pytest.fixture(scope="module")
def nine(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("nine") / "nine.jsonl", tiny.records(9))


@pytest.fixture(scope="module")
def table(request, model_folder, nine, tmp_path_factory):
    folder, launched = tmp_path_factory.mktemp("table"), set()

    def run_of(cell):
        on_four = cell[0] in ON_FOUR
        if on_four not in launched:
            launched.add(on_four)
            chosen = [item.callspec.params["cell"] for item in request.session.items if "cell" in item.fixturenames]
            jobs = [
                (
                    "train",
                    recipe(model_folder(family), method, nine)
                    | ENGINES[name]
                    | {"output": folder / name / family / method, "planned": method in ("dora", "checkpointed", "int4")}
                    | {"onednn": family == "llama"},
                )
                for name, family, method in chosen
                if (name in ON_FOUR) == on_four
            ]
            many.run_jobs(4 if on_four else 2, jobs, folder)
        return folder.joinpath(*cell)

    return run_of


@pytest.mark.xdist_group("table")
def test_it_equals_one_process(table, cell, model_folder, nine, tmp_path_factory):
    _, family, method = cell
    alone = tmp_path_factory.getbasetemp() / f"alone-{family}-{method}"
    glmtune.train(**recipe(model_folder(family), method, nine), output=alone)  # A finished run is not repeated.
    many.assert_close_run(table(cell), alone)
    assert (table(cell) / "samples.json").read_text() == (alone / "samples.json").read_text()


def test_a_run_moves_between_engines_and_world_sizes(model_folder, nine, tmp_path):
    def job(method, run, steps=6, **engine):
        options = recipe(model_folder("glm10b"), method, nine) | {"schedule": "constant", "eval_steps": 1}
        return options | engine | {"max_steps": steps, "output": tmp_path / method / run}

    tour = [ENGINES[name] for name in ("zero3", "fsdp", "zero2", "tp", "zero0", "zero3")]
    legs = [job(method, "tour", steps, **engine) for method in ("full", "lora") for steps, engine in enumerate(tour, 1)]
    legs += [job(*place, 2, engine="fsdp") for place in (("full", "to-one"), ("full", "to-four"), ("lora", "to-four"))]
    many.run_jobs(2, [("train", leg) for leg in legs], tmp_path)
    on_four = job("full", "to-four", engine="fsdp"), job("lora", "to-four", **ENGINES["tp-fsdp"])
    many.run_jobs(4, [("train", leg) for leg in on_four], tmp_path)
    for place in (("full", "to-one"), ("full", "alone"), ("lora", "alone")):
        glmtune.train(**job(*place))
    for run in [*tmp_path.glob("*/to-*"), *tmp_path.glob("*/tour")]:
        many.assert_close_run(run, run.with_name("alone"))


def drop_from_optimizer_state(checkpoint, key):
    path, manifest = checkpoint / "optimizer.safetensors", checkpoint / "glmtune.json"
    save_file({name: tensor * (not name.endswith(key)) for name, tensor in load_file(path).items()}, path)
    sizes = json.loads(manifest.read_text())["files"] | {path.name: path.stat().st_size}
    tiny.edit_json(manifest, checksums={}, files=sizes)


def test_the_8_bit_optimizer_with_its_default_betas(nine, tmp_path):
    """A moment that tips into the next of its 256 values moves its weight, so whole updates are compared, by norm.

    Only a few moments tip, while 8 bits round them all. So engines must differ less than 8 bits differ from 32.
    """
    model = tiny.write_causal(tmp_path / "model", "llama", hidden_size=128)  # Small matrices would keep 32 bits.
    job = recipe(model, "full", nine) | {"optimizer": "adamw-8bit", "schedule": "constant", "max_steps": 6}
    job |= {"eval_data": None, "eval_steps": None, "sample_replies": 0, "warmup_steps": 0}
    glmtune.train(**job | {"max_steps": 3}, output=tmp_path / "alone")
    build.copy_of(tmp_path / "alone", tmp_path / "resumed")
    dropped = {"no-first-moment": "absmax1", "no-second-moment": "absmax2"}  # The scales of their 8-bit values.
    for run, key in dropped.items():
        drop_from_optimizer_state(build.copy_of(tmp_path / "alone", tmp_path / run) / "checkpoints/step-000003", key)
    on_two = [job | {"engine": "ddp", "output": tmp_path / run} for run in ("ddp", "resumed", *dropped)]
    many.run_jobs(2, [("train", each) for each in on_two], tmp_path)
    glmtune.train(**job, output=tmp_path / "alone")
    glmtune.train(**job | {"optimizer": "adamw"}, output=tmp_path / "32-bit")
    start, alone = load_file(model / "model.safetensors"), runs.final_weights(tmp_path / "alone")

    def distance(run):
        """The largest difference of a tensor from that of one process, relative to the tensor's update."""
        weights = runs.final_weights(tmp_path / run)
        return max(float((weights[name] - alone[name]).norm() / (alone[name] - start[name]).norm()) for name in alone)

    rounding = distance("32-bit")
    assert max(distance("ddp"), distance("resumed")) < rounding / 2
    assert min(map(distance, dropped)) > 10 * rounding  # So the comparison above would catch a lost moment.


def test_float16_overflows_are_redone_on_every_engine(llama, nine, tmp_path):
    job = recipe(llama, "lora", nine) | {"dtype": "float16", "max_steps": 3, "schedule": "constant", "eval_steps": 1}
    glmtune.train(**job | {"max_steps": 1}, output=tmp_path / "alone")
    scale = tmp_path / "alone" / "checkpoints" / "step-000001" / "loss_scale.json"
    scale.write_text(scale.read_text().replace("65536.0", "8388608"))
    tiny.edit_json(scale.with_name("glmtune.json"), checksums={})
    names = "fsdp", "tp", "zero0", "zero2", "zero3"
    for name in names:
        build.copy_of(tmp_path / "alone", tmp_path / name)
    many.run_jobs(2, [("train", job | ENGINES[name] | {"output": tmp_path / name}) for name in names], tmp_path)
    glmtune.train(**job, output=tmp_path / "alone")
    for name in names:
        assert "8388608" not in (tmp_path / name / "checkpoints" / "step-000003" / "loss_scale.json").read_text()
        for row, expected in zip(runs.logged(tmp_path / name), runs.logged(tmp_path / "alone"), strict=True):
            assert row == pytest.approx(expected, rel=1e-2)


def test_eval_scores_and_generates_as_one_process_does(llama, nine, tmp_path):
    glmtune.train(**recipe(llama, "ptuning", nine), output=tmp_path / "run")
    job = {
        "adapter": tmp_path / "run" / "final",
        "data": nine,
        "max_new_tokens": 5,
        "temperature": 0.8,
        "batch_size": 4,
    }
    alone = glmtune.evaluate(**job, predictions=tmp_path / "alone.jsonl")
    names = "ddp", "fsdp", "tp"
    jobs = [("evaluate", job | ENGINES[name] | {"predictions": tmp_path / f"{name}.jsonl"}) for name in names]
    for name, result in zip(names, many.run_jobs(2, jobs, tmp_path), strict=True):
        assert result == alone | {"loss": pytest.approx(alone["loss"], rel=1e-5)}
        assert tiny.read_jsonl(tmp_path / f"{name}.jsonl") == tiny.read_jsonl(tmp_path / "alone.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "fsdp", "quantize": "int4"}, "int4 cannot be sharded"),
        ({"zero_stage": 3, "quantize": "nf4"}, "nf4 cannot be sharded"),
        ({"tensor_parallel": 2, "quantize": "int8"}, "int8 cannot be sharded"),
        ({"engine": "fsdp", "optimizer": "adamw-8bit"}, "adamw-8bit cannot be sharded"),
        ({"engine": "deepspeed", "tensor_parallel": 2}, "cannot be combined"),
        ({"engine": "ddp", "offload": True}, "cannot offload"),
        ({"tensor_parallel": 3}, "does not divide the 2 processes"),
    ],
)
def test_any_other_cell_is_refused_before_a_process_starts(options, message, tmp_path):
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.train(model="unread", data="unread", nproc=2, output=tmp_path, **options)


def test_a_model_that_cannot_be_split_is_refused(model_folder, data):
    for family, ways, message in (("gpt2", 2, "Use --engine fsdp"), ("llama", 3, "does not divide the 4 heads")):
        with pytest.raises(glmtune.InputError, match=message):
            glmtune.plan(model=model_folder(family), data=data, tensor_parallel=ways)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", [name for name in ENGINES if name not in ON_FOUR])
def test_it_equals_one_process_on_gpus(engine, llama, nine, tmp_path):
    processes = min(torch.cuda.device_count(), 2)
    if engine == "tp" and processes < 2:
        pytest.skip("needs two GPUs")
    job = recipe(llama, "full", nine) | {"device": "cuda", "dtype": "float32"}
    glmtune.train(**job, nproc=1, output=tmp_path / "alone")
    glmtune.train(**job, **ENGINES[engine], nproc=processes, output=tmp_path / "many")
    many.assert_close_run(tmp_path / "many", tmp_path / "alone")
