"""Each of today's model types has stock transformers' loss and gradients in a packed step with shared prefixes."""

import pytest

from support import parity


@pytest.mark.parametrize(("method", "recompute"), [("lora", False), ("full", True)])
@pytest.mark.parametrize("model_type", parity.TYPES)
def test_lora_and_full_fine_tuning(current_model, model_type, method, recompute, tmp_path):
    model = parity.check_step(current_model(model_type), method, tmp_path, recompute=recompute)
    if method == "lora":
        assert not any(".experts." in name or ".router." in name or ".gate." in name for name in model.trainable)


@pytest.mark.parametrize("model_type", parity.MIXTURES)
def test_lora_on_the_experts(current_model, model_type, tmp_path):
    model = parity.check_step(current_model(model_type), "experts", tmp_path)
    assert sum(".experts." in name for name in model.trainable) == 4 * len(model.network.mixtures)
