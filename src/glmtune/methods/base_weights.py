"""Training the model's own weights: all of them, or the upper layers."""

from torch import nn

from glmtune.methods.base import Method
from glmtune.models.network import Network


class Full(Method):
    trains_base = True
    allows_half_precision_weights = False

    def base_weights(self, network: Network) -> list[nn.Parameter]:
        frozen = network.untrainable_weights()
        return [weight for weight in network.module.parameters() if weight not in frozen]


class Freeze(Method):
    """Trains all but the embeddings, the lowest layers, and a head that is tied to the embedding."""

    trains_base = True
    allows_half_precision_weights = False

    def __init__(self, frozen_layers: int, only_layers: bool = False) -> None:
        """`only_layers` also freezes all that follows the layers."""
        self._frozen_layers, self._only_layers = frozen_layers, only_layers

    def base_weights(self, network: Network) -> list[nn.Parameter]:
        embeddings = [module for module in network.module.modules() if isinstance(module, nn.Embedding)]
        frozen = network.untrainable_weights() | {
            weight for part in (*embeddings, *network.layers[: self._frozen_layers]) for weight in part.parameters()
        }
        if self._only_layers:
            frozen |= {*network.module.parameters()} - {each for layer in network.layers for each in layer.parameters()}
        return [weight for weight in network.module.parameters() if weight not in frozen]
