import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from glmtune.core.example import causal_example
from glmtune.engines.gradients import accumulate_gradients, summed_loss
from glmtune.ops import chunked_head
from glmtune.ops.chunked_head import ChunkedHead

from support import build, tiny


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_chunks_equal_cross_entropy_with_any_weight_for_each_target(chunk, smoothing):
    torch.manual_seed(0)
    body, head = torch.nn.Linear(5, 6), torch.nn.Linear(6, 11)
    weights = [*body.parameters(), *head.parameters()]
    inputs, targets = torch.randn(13, 5), torch.randint(11, (13,))
    plain = functional.cross_entropy(head(body(inputs)), targets, reduction="none", label_smoothing=smoothing)
    by_target = torch.randn(13)
    expected = list(torch.autograd.grad(-(by_target * plain).sum(), weights))
    chunked = ChunkedHead(head, chunk, smoothing)

    torch.testing.assert_close(chunked.logprobs(body(inputs), targets), -plain)
    torch.testing.assert_close(chunked.backward(body(inputs), targets, by_target), -plain)
    torch.testing.assert_close([w.grad for w in weights], expected)
    checkpointed = chunked.checkpointed_logprobs(body(inputs), targets)
    torch.testing.assert_close(checkpointed, -plain)
    torch.testing.assert_close(list(torch.autograd.grad((by_target * checkpointed).sum(), weights)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_large_chunk_is_widened_a_few_rows_at_a_time(dtype, has_weights, monkeypatch):
    logits, targets = torch.randn(13, tiny.VOCAB).to(dtype), torch.randint(tiny.VOCAB, (13,))
    arguments = targets, torch.randn(13) if has_weights else None, 0.1, 0.7
    at_once = chunked_head.SCORE.plain(logits.clone(), *arguments)
    monkeypatch.setattr(chunked_head, "_LOGITS_IN_FLOAT32", 4 * tiny.VOCAB)
    with LogitRows() as seen:
        in_pieces = chunked_head.SCORE.plain(logits, *arguments)
    torch.testing.assert_close(in_pieces, at_once)
    assert max(seen.rows) == 4


class LogitRows(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (tiny.VOCAB,):
                self.rows.append(tensor.numel() // tiny.VOCAB)
        return result


def test_no_tensor_has_a_row_of_logits_for_every_token(llama):
    model = build.tuned(llama, "full", chunk=40)
    examples = [causal_example(range(10, 210), [True] * 200)]
    with LogitRows() as seen:
        accumulate_gradients(model, examples)
        summed_loss(model, [examples])
    assert max(seen.rows) == 40


def test_only_targets_reach_the_head(llama):
    model = build.tuned(llama, "lora", chunk=1000)
    rows = []
    model.network.module.lm_head.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    accumulate_gradients(model, [causal_example(range(10, 110), [False] * 93 + [True] * 7)])
    assert rows == [7]
