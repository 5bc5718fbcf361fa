"""Each private name of another library is still there and does what we rely on, and is used only in `compat`."""

import ast
import importlib.util
import inspect
from pathlib import Path

import pytest
import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils.import_utils import define_import_structure

import glmtune
from glmtune.compat import peft as peft_names
from glmtune.compat import torch as torch_names
from glmtune.compat import transformers as transformers_names

from support import build

OF_PYTHON = {"_exit", "_fields", "_replace", "_asdict", "_current_frames"}


def test_torch():
    with torch_names.FakeTensorMode():
        assert torch_names.is_fake(torch.empty(1))
        with torch_names.unset_fake_temporarily():
            assert not torch_names.is_fake(torch.empty(1))
    before = torch_names.version_of(tensor := torch.zeros(2))
    assert torch_names.version_of(tensor[1:].add_(1)) == torch_names.version_of(tensor) != before
    assert torch_names.tree_leaves([1, {"key": (2,)}]) == [1, 2]
    scores, upstream = torch.randn(2, 5).requires_grad_(), torch.randn(2, 5)
    [expected] = torch.autograd.grad(weights := scores.softmax(1), scores, upstream)
    torch.testing.assert_close(torch_names.softmax_backward(upstream, weights, 1, weights.dtype), expected)
    flash = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    assert flash[3:9] == ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]
    assert {"scale", "window_size_left", "window_size_right"} <= set(flash)
    back = [argument.name for argument in torch.ops.aten._flash_attention_backward.default._schema.arguments]
    assert back[4:14] == ["out", "logsumexp", *flash[3:9], "rng_state", "unused"]
    assert "_local_tensor" in pytest.importorskip("torch.distributed.tensor").DTensor.__slots__
    assert callable(torch.distributed.distributed_c10d._get_default_store)
    assert issubclass(torch_names.compile_error(), Exception)
    assert hasattr(torch._dynamo.config, "allow_unspec_int_on_nn_module")


def test_peft(llama):
    layer = next(each for each in build.tuned(llama, "lora").modules.modules() if hasattr(each, "lora_A"))
    assert peft_names.has_adapter_switch(layer) and not layer.disable_adapters
    peft_names.set_adapter_disabled(layer, True)
    assert layer.disable_adapters


def test_transformers():
    assert transformers_names.ignored_checkpoint_keys(transformers.Glm4MoeForCausalLM)
    assert "_is_hf_initialized" in inspect.getsource(importlib.import_module("transformers.initialization"))
    transformers_names.use_eager_attention(config := transformers.LlamaConfig())
    assert config._attn_implementation_internal == "eager"
    generation = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
    assert generation[transformers_names.FROM_MODEL_CONFIG_KEY]


def test_the_conversion_mapping_of_transformers():
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 8}
    with torch.device("meta"):
        rename = transformers_names.checkpoint_renamer(transformers.MixtralModel(transformers.MixtralConfig(**sizes)))
    name, converter, pattern = rename("layers.0.block_sparse_moe.experts.3.w3.weight")
    assert name == "layers.0.mlp.experts.gate_up_proj" and converter.source_patterns.index(pattern) == 1
    assert transformers_names.conversion_steps(converter) == [("MergeModulelist", 0), ("Concatenate", 1)]
    transposing, *_ = get_checkpoint_conversion_mapping("qwen3_vl_moe")
    assert transformers_names.transposes_only_misfits(transposing)


def test_deepspeed():
    """Read from its source, since importing it takes seconds. The engine tests run these names."""
    if not (spec := importlib.util.find_spec("deepspeed")):
        pytest.skip("needs DeepSpeed")
    root = Path(spec.origin).parent
    for file, names in {
        "runtime/zero/stage_1_and_2.py": ["_hp_optimizer_states_linked", "def _lazy_init_hp_params_optimizer_state"],
        "runtime/zero/stage3.py": ["def _get_fp32_opt_state_partition"],
        "comm/torch.py": ["__compatible_ops__"],
    }.items():
        assert all(name in (root / file).read_text(encoding="utf-8") for name in names), file


def test_no_other_module_uses_a_private_name():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    root, found = Path(glmtune.__file__).parent, []
    for path in sorted(set(root.rglob("*.py")) - set(root.glob("compat/*.py"))):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and any(map(is_private, (node.module or "").split("."))):
                found.append(f"{path.name}: {node.module}")
            is_foreign = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()")
            if is_foreign and is_private(node.attr) and node.attr not in own | OF_PYTHON:
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert not found


def test_one_scan_gives_the_index_of_models_that_transformers_would_build():
    transformers_names.import_models_with_one_scan()
    file = transformers.models.__file__
    assert "define_import_structure(_file)" in Path(file).read_text(encoding="utf-8")
    llama = Path(file).parent / "llama"
    assert define_import_structure(llama) == define_import_structure(str(llama / "__init__.py"))
    assert transformers.models.LlamaConfig is transformers.LlamaConfig
