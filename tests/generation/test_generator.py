"""The generator's cache, queue and recovery, against recomputing each sequence whole."""

import itertools
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.generation import generator
from glmtune.generation.decoding import complete
from glmtune.generation.generator import Generator
from glmtune.generation.prefix_cache import Prefix, PrefixCache
from glmtune.generation.request import Request
from glmtune.ops.attention.kv_cache import CachePath

from support import build, plain

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SYSTEM = list(range(30, 50))


def template_for(folder):
    template = build.template_of(folder)
    template.stop_ids = frozenset()
    return template


def example(template, ids, reply=()):
    if len(template.position_step) == 1:
        return causal_example([*ids, *reply], [False] * (len(ids) + len(reply)))
    return blank_filling_example(ids, [9, *reply], len(ids) - 1)


def request(template, ids, tokens=4, number=0, **options):
    return Request(template, example(template, ids), DecodingOptions(max_new_tokens=tokens, **options), None, number)


def run(model, requests, cache_tokens=500, batch_size=4):
    assert {*complete(model, requests, cache_tokens, batch_size=batch_size)} == {*requests}
    return [each.reply or each.error for each in requests]


def count_tokens(model, monkeypatch):
    """Return a list that gets the number of tokens in each pass."""
    passes, real = [], model.hidden_states
    monkeypatch.setattr(
        model, "hidden_states", lambda batch, *rest: passes.append(len(batch.input_ids)) or real(batch, *rest)
    )
    return passes


def check_random_traffic(model, template, monkeypatch, recompute=plain.logits_alone):
    """Requests with common prefixes join and leave a small cache. Each step's logits must be those of a plain pass."""
    random, seen, real = np.random.default_rng(0), [], generator.next_logits
    engine, ids_of = Generator([model], cache_tokens=120, batch_size=4), {}

    def watched(model, sequences):
        owners = {sequence: each for each, row in engine.requests.items() for sequence in row.sequences}
        logits = real(model, sequences)
        seen.extend((owners[each], each.ids, row.clone()) for each, row in zip(sequences, logits, strict=True))
        return logits

    monkeypatch.setattr(generator, "next_logits", watched)
    stems = [SYSTEM, SYSTEM, [*SYSTEM, *range(60, 77)], [], SYSTEM[:3]]
    with model.evaluating():
        for number in range(10):
            ids = [*stems[number % 5], *random.integers(10, 12, random.integers(1, 3)).tolist()]
            finished = [each for each in ids_of if each.reply]
            if number == 8:  # A dialogue's next turn.
                ids = [*ids_of[finished[-1]], *finished[-1].reply.ids, 12]
            for options in [{"num_beams": 2}] if number == 6 else [{"temperature": 1}] * (1 + (number == 2)):
                ids_of[new := request(template, ids, int(random.integers(1, 6)), len(ids_of), **options)] = ids
                engine.add(new)
            for _ in range(2 * (number % 2)):
                engine.step()
        while engine.requests:
            engine.step()
        assert all(each.reply for each in ids_of) and any(each.cached_tokens for each in ids_of)
        whole = {}
        for each, ids, logits in reversed(seen):  # One plain pass serves a sequence and all its prefixes.
            if (each, *ids) not in whole:
                rows = recompute(model, example(template, ids_of[each], ids))[len(each.prompt) - 1 :]
                whole |= {(each, *ids[:length]): row for length, row in enumerate(rows)}
            torch.testing.assert_close(logits, whole[each, *ids], atol=2e-4, rtol=1e-4)
    assert not engine._scheduler.prefixes._users.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "method"), [("llama", "dora"), ("mistral", "projected"), ("chatglm", "ptuning"), ("gpt2", "lora")]
)
def test_any_traffic_gives_each_sequence_its_own_logits(model_folder, family, method, device, monkeypatch):
    model = build.tuned(model_folder(family), method, tokens=30, device=device)
    check_random_traffic(model, template_for(model_folder(family)), monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["qwen3_next", "glm5_next", "glm_moe_dsa", "gpt_oss", "gemma4_text"])
def test_so_it_does_with_recurrent_sparse_latent_and_sink_attention(current_model, model_type, device, monkeypatch):
    model = build.tuned(current_model(model_type), "lora", tokens=30, device=device)
    template = template_for(current_model(model_type))
    check_random_traffic(model, template, monkeypatch, lambda model, whole: build.packed_logits(model, [whole])[0])


@pytest.fixture(scope="module")
def tuned(llama):
    return build.tuned(llama, "lora"), template_for(llama)


def test_a_shuffled_stream_computes_each_prefix_once_and_is_read_a_window_ahead(tuned, monkeypatch):
    (model, template), read = tuned, itertools.count()
    passes = count_tokens(model, monkeypatch)
    endless = (request(template, [10 + n % 3, *SYSTEM, 100 + n], tokens=1) for n in read)
    finished = complete(model, endless, cache_tokens=44, window=12, batch_size=2)
    first = list(itertools.islice(finished, 12))
    finished.close()
    assert sorted(each.prompt.input_ids[-1] for each in first) == list(range(100, 112))
    assert sum(passes) == 3 * 21 + 12 and next(read) == 12 and torch.is_grad_enabled()


def test_a_recurrent_model_computes_a_common_prefix_once(current_model, monkeypatch):
    model, template = build.tuned(current_model("qwen3_5"), "lora"), template_for(current_model("qwen3_5"))
    passes = count_tokens(model, monkeypatch)
    run(model, [request(template, [*SYSTEM, 100 + n], tokens=1) for n in range(6)], batch_size=2)
    assert sum(passes) == 20 + 6


def test_adapters_share_a_cache_but_no_prefix(llama, tuned):
    (lora, template), prefixed = tuned, build.tuned(llama, "ptuning")
    models = [lora, prefixed, lora, prefixed]
    engine, requests = Generator(models[:2], 50, batch_size=2), [request(template, SYSTEM) for _ in models]
    with lora.evaluating(), prefixed.evaluating():
        for each, model in zip(requests, models, strict=True):
            engine.add(each, model)
        while engine.requests:
            engine.step()
    assert [each.cached_tokens for each in requests] == [0, 0, 19, 19]
    assert [each.reply for each in requests] == [run(model, [request(template, SYSTEM)])[0] for model in models]
    assert requests[0].reply != requests[1].reply


def test_a_finished_row_is_replaced_at_once_and_an_aborted_one_frees_its_slots(tuned):
    model, template = tuned
    engine = Generator([model], 30, batch_size=2)
    short, long, third, large = (request(template, [10 + n] * 3, tokens) for n, tokens in enumerate([1, 9, 9, 25]))
    with model.evaluating():
        for each in (short, long, third, large):
            engine.add(each)
        assert [engine.step(), engine.step()] == [[short, long], [long, third]]
        engine.abort(long)
        assert engine.step() == [third]  # A row is free, but the cache is not.
        engine.abort(third)
        assert engine.step() == [large]


@pytest.mark.parametrize("fault", ["unknown token", "overflow"])
def test_a_failing_request_fails_alone(llama, tuned, fault):
    model, template = build.tuned(llama, "lora"), tuned[1]
    good = [[*SYSTEM, 100], [*SYSTEM, 102], [11]]
    wanted = run(model, [request(template, ids) for ids in good])

    def overflow(module, inputs, output):
        return output.masked_fill(inputs[0][..., None] == 99, torch.nan)

    model.network.module.get_input_embeddings().register_forward_hook(overflow)
    bad = [*SYSTEM, 99 if fault == "overflow" else 2**20]  # It is first, so it computes the common prefix.
    *replies, error = run(model, [request(template, ids) for ids in (*good, bad)])
    assert replies == wanted
    assert "not finite" in str(error) if fault == "overflow" else isinstance(error, IndexError)


@pytest.mark.parametrize("options", [{"temperature": 1}, {"num_beams": 2}], ids=["sampling", "beams"])
def test_memory_running_out_in_mid_reply_changes_no_reply(tuned, options, monkeypatch, caplog):
    (model, template), real = tuned, generator.next_logits

    def replies():
        return run(model, [request(template, [*SYSTEM, 100 + n], 6, n, **options) for n in range(5)])

    def failing(model, sequences):
        logits = real(model, sequences)
        if len(sequences) > 2 and len(sequences[0].ids) == 3:
            raise torch.OutOfMemoryError
        return logits

    wanted = replies()
    monkeypatch.setattr(generator, "next_logits", failing)
    with caplog.at_level(logging.WARNING):
        assert replies() == wanted
    assert "redone with 2 replies at a time" in caplog.text
    monkeypatch.setattr(model, "plan", replace(model.plan, layout=replace(model.plan.layout, tensor_parallel=2)))
    with pytest.raises(torch.OutOfMemoryError):  # One rank of a sharded model cannot retry alone.
        replies()


def test_the_least_recently_used_prefix_gives_way_when_room_is_needed():
    prefixes = PrefixCache(capacity=10, most_prefixes=9, most_snapshots=1)
    first, second, third = (Prefix.of(0, 0, np.full((4, 2), n, dtype=np.int32)) for n in range(3))
    for prefix in (first, second, first, third):
        length, reused = prefixes.longest(prefix)
        slots = prefixes.take(reused, 4 - length)
        prefixes.keep(prefix, CachePath(prefixes.cache, slots))
        prefixes.release(slots)
    assert [prefixes.longest(each)[0] for each in (first, second, third)] == [4, 0, 4]
