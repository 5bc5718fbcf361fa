import functools
import runpy

import pytest
import torch
import transformers

from support import tiny

_TEXT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"head_dim": 16, "intermediate_size": 96}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}


def _rotary(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_PIXTRAL = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_WITH_TOWERS = {
    "mistral3": ({"model_type": "mistral"}, _PIXTRAL | {"num_attention_heads": 2}),
    "glm4v": (_rotary(2, 1, 1, partial_rotary_factor=0.5), _VISION),
    "glm4v_moe": (_rotary(2, 1, 1, partial_rotary_factor=0.5) | _EXPERTS | {"n_routed_experts": 4}, _VISION),
    "qwen3_vl": (_rotary(4, 2, 2), _VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (_rotary(4, 2, 2) | _EXPERTS | {"num_experts": 4}, _VISION | {"deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": (_rotary(4, 2, 2), _VISION),
}


@pytest.fixture(scope="session")
def published(current_model, shared, tmp_path_factory):
    """Like `current_model`, and it also knows more types with a vision tower."""
    randomise = runpy.run_path(str(shared / "reference" / "current" / "tiny_models.py"))["randomise"]

    @functools.cache
    def make(model_type):
        if model_type not in _WITH_TOWERS:
            return current_model(model_type)
        (text, vision), tokenizer = _WITH_TOWERS[model_type], tiny.byte_tokenizer()
        ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(
            model_type, text_config=_TEXT | text | ids | {"bos_token_id": None}, vision_config=dict(vision)
        )
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        randomise(model, 0)
        model.save_pretrained(folder := tmp_path_factory.mktemp(model_type))
        tokenizer.save_pretrained(folder)
        return folder

    return make
