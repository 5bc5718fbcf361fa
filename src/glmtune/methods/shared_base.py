"""A model that takes its base's weights from elsewhere, instead of loading a copy of its own."""

from collections.abc import Callable

from torch import Tensor, nn

from glmtune.methods.tuned import TunedModel
from glmtune.weights.quantization.layers import PackedMatrix


def load_with_shared_base(model: TunedModel, lend: Callable[[str, str], Tensor]) -> TunedModel:
    """In place of `model.load()`. `lend` gives a tensor by its slot's name and its attribute there."""
    borrowed: dict[Tensor, Tensor] = {}
    for name, slot in model.slots.items():
        for attribute in ("values", "scales") if isinstance(slot.owner, PackedMatrix) else (slot.attribute,):
            place, tensor = getattr(slot.owner, attribute), lend(name, attribute).detach()
            if tensor.ndim < 2 and attribute != "scales":
                tensor = tensor.to(place.dtype, copy=True)  # An adapter may bring biases of its own.
            borrowed[place] = nn.Parameter(tensor, False) if isinstance(place, nn.Parameter) else tensor
    for owner in model.network.module.modules():  # Not only the slots' owners: a head may be tied to the embedding.
        for attribute, place in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            if place in borrowed:
                setattr(owner, attribute, borrowed[place])
    model.allocate(model.plan.device)
    model.put_starting_weights()
    model.add_prefix()
    return model
