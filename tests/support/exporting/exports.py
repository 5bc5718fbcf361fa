"""Adapters to export, and the logits of a model loaded as `chat` loads it."""

import torch

from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions

from support import build


def write_adapter(model, method, folder):
    folder.mkdir()
    build.tuned(model, method).save(None, folder)
    return folder


def loaded_logits(**options):
    setup = Setup(ModelOptions(**options))
    example = setup.template.encode(setup.frame(build.conversation("a cat 你好", "sat on the mat")))
    model = setup.load(build.plan())
    with model.evaluating():
        return build.packed_logits(model, [example])[0]


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
