"""What a method decides."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor, nn

from glmtune.models.loading.placement import Placement
from glmtune.models.network import Network


class Method:
    """This base class trains nothing: it is the model as it is."""

    trains_base = False
    """Whether the result is a whole model rather than an adapter."""
    file_stem = "model"
    allows_narrow_weights = True
    prefix_length = 0

    def base_weights(self, network: Network) -> list[nn.Parameter]:
        """Those of the model's own weights that are trained."""
        return []

    def adapt(self, network: Network) -> None:
        """Add the method's own weights to the network, in float32 and on the meta device."""

    def starting_weights(self, network: Network, placement: Placement) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight that `adapt` added, with its value. Drawn on the CPU, so that any device gets the same."""
        return iter(())

    def prefix_encoder(self, network: Network) -> nn.Module | None:
        """On the CPU, with its starting weights."""
        return None

    def adapter_tensors(self, network: Network) -> Mapping[str, Tensor]:
        """The weights themselves, by their names in the file."""
        raise TypeError(f"{type(self).__name__} has no adapter")

    def save_settings(self, folder: Path) -> None:
        """What other tools need beside the adapter's weights."""
