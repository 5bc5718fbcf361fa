"""Count a network's matrices: for the time that a pass takes, and for the memory that streaming frees."""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from glmtune.core.plan import Plan
from glmtune.models.family import Architecture
from glmtune.models.loading.streamed import streamed_matrices
from glmtune.models.network import Network
from glmtune.weights.quantization.codecs import HalfPrecisionCodec
from glmtune.weights.quantization.layers import PackedMatrix


@dataclass(frozen=True)
class MatrixCounts:
    """Numbers of weights."""

    layers: int
    """In all the layers' matrices, with the experts'."""
    experts: int
    chosen_share: float
    """The share of a layer's experts that one token goes to."""
    head: int
    trains_head: bool
    adapter: float
    """The weights of LoRA that one token is multiplied by."""
    widths: float
    """The inputs and outputs of the matrices that one token goes through, which stand for its activations."""
    attending_layers: int
    prefix: int
    """The keys of P-tuning that every token attends to."""

    @property
    def active(self) -> float:
        """What one token is multiplied by."""
        return self.layers * self.share_used(1)

    def share_used(self, tokens: float) -> float:
        """The share of `layers` that some of `tokens` tokens need, if they choose their experts at random."""
        return 1 - self.experts / self.layers * math.pow(1 - self.chosen_share, tokens)


def count_matrices(network: Network, architecture: Architecture, prefix: int = 0) -> MatrixCounts:
    inside = {module for layer in network.layers for module in layer.modules()}
    shapes = [
        slot.owner.shape if isinstance(slot.owner, PackedMatrix) else slot.tensor.shape
        for slot in network.slots.values()
        if slot.owner in inside
    ]
    layers = sum(math.prod(shape) for shape in shapes if len(shape) > 1)
    experts = sum(each.count * sum(map(math.prod, each.shapes.values())) for each in network.mixtures)
    chosen = max((each for module in inside if isinstance(each := getattr(module, "top_k", None), int)), default=0)
    share = min(chosen / network.mixtures[0].count, 1) if chosen and network.mixtures else 1
    widths: float = sum(sum(shape) for shape in shapes if len(shape) == 2)
    # An expert's rows are also gathered, weighted and scattered.
    widths += 2 * share * sum(each.count * sum(map(sum, each.shapes.values())) for each in network.mixtures)
    routed = {weight for each in network.mixtures for weight in each.experts.parameters()}
    lora = (weight for name, weight in network.module.named_parameters() if "lora" in name)
    head = architecture.vocab_size * architecture.hidden_size
    outside = (slot.tensor for slot in network.slots.values() if slot.owner not in inside)
    return MatrixCounts(
        layers=max(layers, experts, 1),
        experts=experts,
        chosen_share=share,
        head=head,
        trains_head=any(weight.requires_grad and weight.numel() >= head for weight in outside),
        adapter=sum(weight.numel() * (share if weight in routed else 1) for weight in lora),
        widths=widths,
        attending_layers=len(network.layers) - len(network.recurrent),
        prefix=prefix,
    )


def stored_bytes(network: Network, architecture: Architecture) -> int:
    """About how large the model's files are, from its config alone."""
    size, total = (architecture.stored_dtype or torch.float32).itemsize, 0
    for slot in network.slots.values():
        if not isinstance(matrix := slot.owner, PackedMatrix):
            total += slot.tensor.numel() * size
        elif architecture.stored_quantization and not isinstance(matrix.codec, HalfPrecisionCodec):
            is_release = matrix.codec in network.packed_in_files.values() or not network.packed_in_files
            total += matrix.values.nbytes + matrix.scales.nbytes if is_release else math.prod(matrix.shape)
        else:
            total += math.prod(matrix.shape) * size
    return total


def bytes_if_resident(network: Network, plan: Plan) -> Counter[int | None]:
    """By layer, what the streamed matrices would take on the device. The embeddings and the head have no layer."""
    sizes: Counter[int | None] = Counter()
    for matrix in streamed_matrices(network).values():
        is_upcast = isinstance(matrix.codec, HalfPrecisionCodec) and not plan.narrow_dtype
        packed = matrix.values.nbytes + matrix.scales.nbytes
        sizes[matrix.layer] += math.prod(matrix.shape) * plan.dtype.itemsize if is_upcast else packed
    return sizes
