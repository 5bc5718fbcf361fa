"""LLaMA-Factory's `train` command, in this process. Run as a script: FILE.yaml [key=value ...]."""

import sys
from types import ModuleType

from transformers.utils import is_torchaudio_available

if not is_torchaudio_available():  # LLaMA-Factory imports it even for text. transformers remembers this answer.
    sys.modules["torchaudio"] = ModuleType("torchaudio")

from llamafactory.train.tuner import run_exp

run_exp()
