"""Export to GGUF, and compare llama.cpp with glmtune."""

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions

from support import build, tiny

QUESTION = "the cat sat on 123 mats 你好"


def export(output, gguf_type="f32", **options):
    return glmtune.export(output=output, overwrite=True, format="gguf", gguf_type=gguf_type, **options)


def messages(*texts, system=None):
    return tiny.chat_record(*texts, system=system)["messages"]


def prompt_ids(setup, *texts, system=None):
    return setup.prompt(build.conversation(*texts, system=system), 0)[0].input_ids.tolist()


class Trained:
    """A model as `chat` loads it, and its prompt for one question."""

    def __init__(self, **options):
        self.setup = Setup(ModelOptions(**options))
        self.model, self.prompt = self.setup.load(build.plan()), prompt_ids(self.setup, QUESTION)

    def logits(self, ids):
        with self.model.evaluating():
            return build.packed_logits(self.model, [build.example_of(ids)])[0][-1]

    def difference(self, server, ids=None):
        """The largest difference in llama.cpp's 300 highest logits, apart from a constant."""
        tokens, theirs = server.logprobs(ids or self.prompt, 300)
        gaps = self.logits(ids or self.prompt)[tokens] - theirs
        return float((gaps - gaps.median()).abs().max())
