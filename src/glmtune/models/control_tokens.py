"""A tokenizer's control tokens, and whether the model's embedding and head have trained rows for them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.models.family import Family
from glmtune.models.network import Network
from glmtune.tokenization.sentence_piece import PieceTemplate
from glmtune.weights.files import SAME_MODEL
from glmtune.weights.mapped import row_tiles
from glmtune.weights.quantization.layers import PackedEmbedding, PackedLinear

# Rows are alike if closer than this fraction of a typical row's distance from the mean.
_INDISTINGUISHABLE = 0.1
_ROWS_SAMPLED = 512
_LAST_ROWS = 32
_COPIES = {("GLM-10B", "[gMASK]")}  # Its published row is a copy of a trained one, that of <|endofpiece|>.


def control_tokens(template: Template) -> dict[int, str]:
    """Return the tokenizer's added tokens by id."""
    if isinstance(template, PieceTemplate):
        return {template.pieces.special(name): name for name in template.pieces.special_names.values()}
    added = template.tokenizer.added_tokens_decoder  # type: ignore[attr-defined]
    return {token: str(name) for token, name in added.items()}


@dataclass(frozen=True)
class TokenLayers:
    """The paths and shapes of the two layers that have a row for each token."""

    embedding: str
    head: str
    is_tied: bool
    shapes: dict[str, tuple[int, ...]]
    padding_id: int | None

    @classmethod
    def of(cls, network: Network) -> "TokenLayers":
        """Find the layers in a network that has no adapter yet."""
        paths = {module: path for path, module in network.module.named_modules()}
        embedding, head = layers = _embedding_and_head(network)
        matrices = [
            each.matrix if isinstance(each, PackedEmbedding | PackedLinear) else each.get_parameter("weight")
            for each in layers
        ]
        shapes = {paths[layer]: tuple(matrix.shape) for layer, matrix in zip(layers, matrices, strict=True)}
        is_tied = matrices[0] is matrices[1]
        return cls(paths[embedding], paths[head], is_tied, shapes, getattr(embedding, "padding_idx", None))


def stored_rows(family: Family, layers: TokenLayers, ids: Sequence[int]) -> dict[str, Tensor]:
    """Read only these tokens' rows from the weight files, as float32, by layer path."""
    wanted = torch.tensor(ids)
    found = {}
    for path, matrix in _stored_matrices(family, layers):
        found[path] = rows = torch.zeros(len(wanted), matrix.shape[1])
        for tile in row_tiles(matrix):
            inside = (wanted >= tile.start) & (wanted < min(tile.stop, len(matrix)))
            rows[inside] = matrix[wanted[inside]].detach().float()
    if layers.is_tied and found:
        return dict.fromkeys(layers.shapes, next(iter(found.values())))
    if missing := layers.shapes.keys() - found.keys():
        raise InputError(
            f"{family.folder.path}: the weights lack {min(missing)}.weight, or have another shape for it.",
            SAME_MODEL,
        )
    return found


def untrained_rows(
    family: Family, layers: TokenLayers, tokens: Collection[int], controls: Mapping[int, str]
) -> dict[str, set[int]]:
    """Return those of `tokens` whose row was never trained, by layer path.

    Tokens that pretraining never saw all get the same updates, so their rows end up alike, or decay to nothing. A row
    that was added later is often the mean of the others.
    """
    size = min(shape[0] for shape in layers.shapes.values())
    copies = {token for token, name in controls.items() if (family.architecture.release, name) in _COPIES}
    asked = sorted(token for token in tokens if token < size and token not in copies)
    if not asked:
        return {path: set() for path in layers.shapes}
    ordinary = [token for token in _evenly(range(size)) if token not in controls]
    # The last rows often only pad the matrix to a round size, so they show what an unused row looks like.
    peers = {*_evenly(sorted(token for token in controls if token < size)), *range(size)[-_LAST_ROWS:]}
    ids = [*asked, *ordinary, *sorted(peers - {*asked, *ordinary, *copies})]
    found = {}
    for path, rows in stored_rows(family, layers, ids).items():
        own, sample = rows[: len(asked)], rows[len(asked) : len(asked) + len(ordinary)]
        mean = sample.mean(dim=0)
        near = _INDISTINGUISHABLE * (sample - mean).norm(dim=1).median()
        distances = torch.cdist(own - mean, rows - mean)
        distances.diagonal().fill_(torch.inf)
        is_blank = torch.minimum(own.norm(dim=1), (own - mean).norm(dim=1)) < near
        if layers.padding_id in asked and (path == layers.embedding or layers.is_tied):
            is_blank[asked.index(layers.padding_id)] = False  # torch makes that row zero on purpose.
        is_untrained = is_blank | (distances.amin(dim=1) < near)
        found[path] = {token for token, untrained in zip(asked, is_untrained.tolist(), strict=True) if untrained}
    return found


def _embedding_and_head(network: Network) -> tuple[nn.Module, nn.Module]:
    module: Any = network.module
    if hasattr(module, "get_input_embeddings"):  # Asking for its class would import transformers for GLM's own too.
        return module.get_input_embeddings(), module.get_output_embeddings()
    [embedding] = (each for path, each in module.named_modules() if path.endswith("word_embeddings"))
    return embedding, network.module.get_submodule("lm_head")


def _evenly(ids: Sequence[int]) -> Sequence[int]:
    return ids[:: max(-(-len(ids) // _ROWS_SAMPLED), 1)]


def _stored_matrices(family: Family, layers: TokenLayers) -> Iterator[tuple[str, Tensor]]:
    """Yield the embedding's and the head's weights by layer path, memory-mapped if possible."""
    waiting = [layers.embedding] if layers.is_tied else [layers.embedding, layers.head]
    for _, tensors in family.stored_tensors([f"{path}.weight" for path in waiting]):
        for name, tensor in tensors:
            if (path := name.removesuffix(".weight")) in waiting and tensor.shape == layers.shapes[path]:
                yield path, tensor if isinstance(tensor, Tensor) else tensor.deferred().whole()
                waiting.remove(path)
                if not waiting:
                    return
