"""Generate replies with a key-value cache, on the same packed path as training."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions, flag
from glmtune.core.example import Example
from glmtune.generation.beams import search_together
from glmtune.generation.continuation import Continuation, Reply, constrain, next_logits
from glmtune.methods.tuned import TunedModel

log = logging.getLogger(__name__)


def generate(
    model: TunedModel,
    template: Template,
    prompts: Sequence[Example],
    options: DecodingOptions,
    position_limit: int | None = None,
    first_number: int = 0,
) -> list[Reply]:
    """Each prompt samples from its own generator, numbered from `first_number`, so batching changes no reply."""
    rooms = [room_for_reply(prompt, template, options.max_new_tokens, position_limit) for prompt in prompts]
    with model.evaluating():
        if options.num_beams > 1:
            return search_together(model, template, prompts, rooms, options)
        generators = [sampling_generator(options.seed, first_number + index) for index in range(len(prompts))]
        live = dict(enumerate(map(Continuation, prompts)))
        replies: dict[int, Reply] = {}
        while live:
            # One transfer a step, and sampling on the CPU draws the same tokens on any device.
            for index, scores in zip(list(live), next_logits(model, list(live.values())).cpu(), strict=True):
                so_far = live.pop(index)
                constrain(scores, so_far.ids, template, options)
                token = (
                    sample_token(scores, generators[index], options) if options.temperature else int(scores.argmax())
                )
                if token in template.stop_ids:
                    replies[index] = Reply(so_far.ids, stopped=True)
                elif len(so_far.ids) + 1 >= rooms[index]:
                    replies[index] = Reply([*so_far.ids, token], stopped=False)
                else:
                    live[index] = so_far.followed_by(token, template)
    return [replies[index] for index in range(len(prompts))]


def warn_of_idle_controls(options: DecodingOptions) -> None:
    needs = {} if options.temperature else dict.fromkeys(["top_p", "top_k"], "a --temperature above 0")
    if options.num_beams == 1:
        needs["length_penalty"] = "--num-beams above 1"
    for name, needed in needs.items():
        if getattr(options, name) != DecodingOptions.model_fields[name].default:
            log.warning("%s has no effect without %s.", flag(name), needed)
    if options.min_new_tokens > options.max_new_tokens:
        log.warning("--max-new-tokens %d cuts every reply short of --min-new-tokens.", options.max_new_tokens)


def room_for_reply(prompt: Example, template: Template, max_new_tokens: int, position_limit: int | None) -> int:
    reached = int(prompt.positions[:, -1] @ template.position_step)
    return min(max_new_tokens, position_limit - reached) if position_limit else max_new_tokens


def sampling_generator(seed: int, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))


def sample_token(scores: torch.Tensor, generator: torch.Generator, options: DecodingOptions) -> int:
    from transformers.generation import logits_process as steps

    warpers = steps.LogitsProcessorList([steps.TemperatureLogitsWarper(options.temperature)])
    if options.top_k:
        warpers.append(steps.TopKLogitsWarper(options.top_k))
    if options.top_p < 1:
        warpers.append(steps.TopPLogitsWarper(options.top_p))
    shifted = scores.double() - scores.max()  # So that a tiny temperature cannot overflow.
    return int(torch.multinomial(warpers(torch.LongTensor([[]]), shifted[None]).softmax(1), 1, generator=generator))
