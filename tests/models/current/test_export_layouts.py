"""An export or a full result has its base's layout, tower and prediction layer, and stock transformers' loss."""

import json

import pytest
import torch

import glmtune
from glmtune.engines.gradients import accumulate_gradients
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.models.registry import open_family
from glmtune.weights.joined import JoinedTensor
from glmtune.weights.writing import DeferredTensor, write_tensors

from support import build, parity, tiny
from support.data.checkpoints import in_bfloat16, rewritten, tensors_in, with_prediction_layer

MIXTURES = ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next", "qwen3_moe", "qwen3_next", "qwen3_5_moe"]
MIXTURES += ["deepseek_v3", "gpt_oss", "gemma4", "mixtral", "granitemoe"]
PREDICTING = ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next", "deepseek_v3", "qwen3_next", "qwen3_5"]
PASSED = ("visual", "vision", "multi_modal", "mtp.", "layers.3.")
PROCESSOR = b'{"patch_size":   2}\n'


def as_published(published, model_type, to):
    """In bfloat16 and two shards, with a processor's file and any prediction layer."""
    add = with_prediction_layer if model_type in PREDICTING else lambda tensors: tensors
    folder = rewritten(published(model_type), to, lambda tensors: in_bfloat16(add(tensors)), shards=2)
    (folder / "preprocessor_config.json").write_bytes(PROCESSOR)
    return folder


def assert_laid_out_like(base, folder):
    ours, theirs = tensors_in(folder), tensors_in(base)
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    for name in (name for name in theirs if any(part in name for part in PASSED)):
        assert ours[name].dtype == theirs[name].dtype and torch.equal(ours[name], theirs[name]), name
    config, original = (json.loads((each / "config.json").read_text()) for each in (folder, base))
    assert all(config.get(key) == original.get(key) for key in ("model_type", "architectures", "vision_config"))
    assert (folder / "preprocessor_config.json").read_bytes() == PROCESSOR


def assert_same_loss(model, stock):
    examples = parity.tree_of_examples()
    with torch.no_grad():
        wanted = parity.stock_mean_loss(stock, examples)
    torch.testing.assert_close(accumulate_gradients(model, examples).mean(), wanted, rtol=0, atol=1e-4)


def adapted(base, folder, method="experts", quantization=None):
    model = build.tuned(base, method, quantization)
    folder.mkdir()
    model.save(None, folder)
    return model


@pytest.mark.parametrize("model_type", [*MIXTURES, "qwen3_5", "mistral3", "qwen3_vl_moe"])
def test_a_merged_export_has_the_publishers_layout_and_our_loss(published, model_type, tmp_path):
    base = as_published(published, model_type, tmp_path / "base")
    model = adapted(base, tmp_path / "adapter", "lora" if model_type in ("qwen3_5", "mistral3") else "experts")
    glmtune.export(model=base, adapter=tmp_path / "adapter", output=tmp_path / "export")
    assert_laid_out_like(base, tmp_path / "export")
    assert_same_loss(model, parity.stock_model(tmp_path / "export"))


@pytest.mark.parametrize(("model_type", "quantization"), [("glm4_moe", "nf4"), ("gpt_oss", "int4")])
def test_experts_are_merged_into_their_quantized_values(published, model_type, quantization, tmp_path):
    model = adapted(base := published(model_type), tmp_path / "adapter", quantization=quantization)
    glmtune.export(model=base, adapter=tmp_path / "adapter", quantize=quantization, output=tmp_path / "export")
    assert_same_loss(model, parity.stock_model(tmp_path / "export"))


@pytest.mark.filterwarnings("error:.*exclude_modules")
def test_an_unmerged_adapter_on_experts_loads_beside_a_tower(published, tmp_path):
    model = adapted(base := published("glm4v_moe"), tmp_path / "adapter")
    glmtune.export(model=base, adapter=tmp_path / "adapter", merge=False, output=tmp_path / "export")
    assert_same_loss(model, parity.stock_model(base, tmp_path / "export"))
    assert "AutoModelForImageTextToText" in (tmp_path / "export" / "README.md").read_text()


@pytest.mark.parametrize("model_type", ["glm4_moe", "qwen3_vl_moe"])
def test_without_an_adapter_every_tensor_is_written_as_it_was_stored(published, model_type, tmp_path):
    base = as_published(published, model_type, tmp_path / "base")
    assert glmtune.export(model=base, output=tmp_path / "export")["dtype"] == "bfloat16"
    torch.testing.assert_close(tensors_in(tmp_path / "export"), tensors_in(base), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", MIXTURES)
def test_near_ties_do_not_fail_a_half_precision_export(published, model_type, dtype, tmp_path):
    result = glmtune.export(model=published(model_type), output=tmp_path / "export", dtype=dtype)
    assert 0 < result["logit_drift"] <= result["tolerance"]


@pytest.mark.parametrize(("model_type", "part"), [("glm4_moe", "e_score_correction_bias"), ("glm_moe_dsa", "wq_b")])
def test_held_choices_do_not_hide_a_wrong_router_or_indexer(published, model_type, part, tmp_path, monkeypatch):
    def wrongly(tensors, *rest):
        wrong = {name: DeferredTensor.of(-each.whole()) for name, each in tensors.items() if part in name}
        write_tensors(tensors | wrong, *rest)

    monkeypatch.setattr("glmtune.exporting.formats.model.write_tensors", wrongly)
    with pytest.raises(glmtune.RunError, match="experts or keys that the export chooses"):
        glmtune.export(model=published(model_type), output=tmp_path / "export", dtype="bfloat16")


def test_routers_stay_in_float32_in_a_half_precision_export(published, tmp_path):
    glmtune.export(model=published("glm4_moe"), output=tmp_path / "export", dtype="bfloat16")
    wanted = in_bfloat16(tensors_in(published("glm4_moe")))
    torch.testing.assert_close(tensors_in(tmp_path / "export"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "method"), [("glm4_moe", "full"), ("qwen3_5_moe", "freeze"), ("gemma3", "full")]
)
def test_a_trained_model_resumes_and_keeps_what_it_does_not_train(published, model_type, method, tmp_path):
    base, data = as_published(published, model_type, tmp_path / "base"), tmp_path / "data.jsonl"
    job = {"model": base, "data": tiny.write_jsonl(data, tiny.records(3)), "batch_size": 1, "sample_replies": 0}
    job |= {"save_steps": 1, "keep_checkpoints": 1, "output": tmp_path / "run", **build.METHODS[method]}
    for steps in (1, 3):
        glmtune.train(**job, max_steps=steps)
    final = tmp_path / "run" / "final"
    glmtune.export(model=final, output=tmp_path / "export")
    model = build.tuned(final)
    for folder in (final, tmp_path / "export"):
        assert_laid_out_like(base, folder)
        assert_same_loss(model, parity.stock_model(folder))


def test_the_check_reads_only_the_experts_that_are_chosen(published, tmp_path, monkeypatch):
    read, matrix = [], JoinedTensor.matrix
    monkeypatch.setattr(JoinedTensor, "matrix", lambda self, expert: read.append(expert) or matrix(self, expert))
    model = StreamedModel(open_family(str(published("mixtral"))), None, None, torch.device("cpu"), tmp_path)
    model.logits([build.example_of([9])])
    assert len(read) == 3 * 2 * 2  # Layers, chosen experts and projections.
