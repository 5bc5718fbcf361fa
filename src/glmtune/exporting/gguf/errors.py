"""The refusal of a model that llama.cpp cannot reproduce."""

from glmtune.core.errors import InputError


def cannot_hold(cause: str) -> InputError:
    return InputError(
        f"--format gguf: {cause}.", "Leave it out to export safetensors, or run the model with glmtune serve."
    )
