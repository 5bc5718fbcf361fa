"""Write down what glmtune will train on, so that the rivals do the same work. Run as a script: JOB [--for-peers]."""

import json
import math
import sys
from pathlib import Path

import torch

from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.recipe import resolve_recipe
from glmtune.builders.setup import Setup
from glmtune.builders.tasks.registry import make_task
from glmtune.core.config.options import TrainOptions
from glmtune.core.plan import Plan
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.training.schedule import Schedule


def opened(job):
    options = TrainOptions(**json.loads((job / "options.json").read_text()))
    setup = Setup(options)
    return resolve_recipe(options, setup), setup


def starting_model(options, setup):
    dtype = torch.float32 if options.dtype == "auto" else getattr(torch, options.dtype)
    plan = Plan(torch.device(options.device), dtype, 1, 1)
    return TunedModel(setup.family, make_method(options, setup.family, None), plan).load(seed=options.seed)


def write_for_peers(job, options, setup):
    """The same starting adapter, and a config that says float32: LLaMA-Factory loads whatever that says."""
    for folder in ("start", "model"):
        (job / folder).mkdir()
    starting_model(options, setup).save(setup.template, job / "start")
    for file in setup.family.folder.path.iterdir():
        if file.name != "config.json":
            (job / "model" / file.name).symlink_to(file.resolve())
    config = json.loads((setup.family.folder.path / "config.json").read_text())
    (job / "model" / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32", "dtype": "float32"}))


def main(job, for_peers):
    options, setup = opened(job)
    assert setup.family.folder.weight_files  # This downloads them: the timed runs are offline.
    data = load_training_data(options, setup)[0]
    schedule = Schedule(options, len(data.groups))
    groups = data.groups if options.task == "sft" else make_task(options, setup).groups(data, schedule)
    order = [index for step in range(1, schedule.total + 1) for index in schedule.indices(step)]
    examples = [example for index in order for example in groups[index]]
    rows = [
        {name: getattr(example, name).tolist() for name in ("input_ids", "target_ids", "positions")}
        | {"bidirectional": example.bidirectional, "reward": example.reward}
        for example in examples
    ]
    (job / "examples.json").write_text(json.dumps(rows))
    if for_peers:
        write_for_peers(job, options, setup)
    # A frozen weight takes a multiplication and an addition going forward, and again going back.
    network, architecture = setup.family.build(torch.float32), setup.family.architecture
    in_layers = sum(network.module.get_submodule(path).weight.numel() for path in network.linear_layers())
    for mixture in network.mixtures:
        in_layers += network.config.num_experts_per_tok * sum(map(math.prod, mixture.shapes.values()))
    targets = sum(example.target_count for example in examples)
    in_head = architecture.hidden_size * architecture.vocab_size
    each = {"sft": 4, "dpo": 6, "kto": 5}[options.task]  # With the reference, and KTO's mismatched half going forward.
    flops = {"flops_of_a_token": each * in_layers, "flops_of_the_head": each * in_head * targets}
    print(json.dumps({"tokens": sum(map(len, examples)), **flops}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--for-peers" in sys.argv)
