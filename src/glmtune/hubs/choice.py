"""Choose the hub that names are fetched from."""

import os

from glmtune.core.hub_names import HubName

_ON, _OFF = ("1", "true", "t", "y", "yes", "on"), ("0", "false", "f", "n", "no", "off")


def chosen_hub(given: HubName | None = None) -> HubName:
    """The given hub, or else the one that LLaMA-Factory's or ms-swift's environment variable selects."""
    factory, swift = (os.environ.get(name, "").strip().lower() for name in ("USE_MODELSCOPE_HUB", "USE_HF"))
    return given or ("modelscope" if factory in _ON or swift in _OFF else "huggingface")
