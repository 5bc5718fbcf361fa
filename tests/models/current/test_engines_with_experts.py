"""Every engine trains today's layers as one process does, also when most experts get no token."""

import pytest

import glmtune

from support import build, many, tiny

ENGINES = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    **{f"zero{stage}": {"zero_stage": stage} for stage in (2, 3)},
}
CELLS = [
    *[("ddp", "qwen3_moe", "experts"), ("zero2", "mixtral", "full")],
    *[("fsdp", "glm4_moe_lite", "experts"), ("fsdp", "granitemoe", "full"), ("fsdp", "glm4_moe", "lora")],
    *[("zero3", "glm4_moe", "experts"), ("zero3", "deepseek_v3", "full")],
    *[("zero3", "glm5_next", "full"), ("fsdp", "qwen3_5_text", "full")],
]


def recipe(folder, method, data):
    """The second step has one example, so a rank runs a dummy token, which leaves six of the eight experts idle."""
    job = {"model": folder, "data": data, "batch_size": 2, "max_steps": 2, "micro_batch_tokens": 60, "device": "cpu"}
    job |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "sample_replies": 0, "recompute": method == "full"}
    return job | build.METHODS[method]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("three") / "three.jsonl", tiny.records(3))


@pytest.fixture(scope="module")
def on_two_ranks(request, current_model, three, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    chosen = [item.callspec.params["moe_cell"] for item in request.session.items if "moe_cell" in item.fixturenames]
    jobs = [
        (
            "train",
            recipe(current_model(cell[1]), cell[2], three) | ENGINES[cell[0]] | {"output": folder.joinpath(*cell)},
        )
        for cell in chosen
    ]
    many.run_jobs(2, jobs, folder)
    return folder


@pytest.mark.xdist_group("current engines")
@pytest.mark.parametrize("moe_cell", CELLS, ids="-".join)
def test_two_ranks_equal_one_process(on_two_ranks, moe_cell, current_model, three, tmp_path):
    glmtune.train(**recipe(current_model(moe_cell[1]), moe_cell[2], three), output=tmp_path)
    many.assert_close_run(on_two_ranks.joinpath(*moe_cell), tmp_path)


@pytest.mark.planned
def test_tensor_parallelism_is_refused_before_loading(current_model, three, tmp_path):
    (tmp_path / "config.json").write_bytes((current_model("glm4_moe") / "config.json").read_bytes())
    with pytest.raises(glmtune.InputError, match=r"(?s)--tensor-parallel is for.*--engine fsdp"):
        glmtune.plan(model=tmp_path, tensor_parallel=2, nproc=2)
