"""Read and compare run folders."""

import torch
from safetensors.torch import load_file

from support.tiny import read_jsonl


def final_weights(run):
    return {name: tensor for path in (run / "final").glob("*.safetensors") for name, tensor in load_file(path).items()}


def logged(run):
    """The rows of metrics.jsonl, without their timings."""
    return [{key: value for key, value in row.items() if key != "seconds"} for row in read_jsonl(run / "metrics.jsonl")]


def losses(run):
    return [row["loss"] for row in logged(run) if "loss" in row]


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def assert_same_run(run, reference):
    assert logged(run) == logged(reference)
    assert final_weights(reference)
    torch.testing.assert_close(final_weights(run), final_weights(reference), rtol=0, atol=0)


def flags(options):
    pairs = (([f"--{name}"] if value is True else [f"--{name}", str(value)]) for name, value in options.items())
    return [argument for pair in pairs for argument in pair]
