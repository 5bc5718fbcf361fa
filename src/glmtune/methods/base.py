"""The interface of a fine-tuning method."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor, nn

from glmtune.models.loading.placement import Placement
from glmtune.models.network import Network


class Method:
    """A fine-tuning method: which weights it trains, adds and saves. This base class trains nothing."""

    trains_base = False
    """Whether the result is a whole model rather than an adapter."""
    file_stem = "model"
    allows_half_precision_weights = True
    prefix_length = 0

    def base_weights(self, network: Network) -> list[nn.Parameter]:
        """The model's own weights that the method trains."""
        return []

    def needs_plain_layer(self, path: str) -> bool:
        """Whether the method copies or replaces the frozen module at `path`, whose matrix then cannot be streamed."""
        return False

    def adapt(self, network: Network) -> None:
        """A model converter: add the method's own weights to the network, in float32 and on the meta device."""

    def starting_weights(self, network: Network, placement: Placement) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair each added weight with its initial value, drawn on the CPU so that any device gets the same."""
        return iter(())

    def prefix_encoder(self, network: Network) -> nn.Module | None:
        """The initialized P-tuning encoder, on the CPU, if the method has one."""
        return None

    def adapter_tensors(self, network: Network) -> Mapping[str, Tensor]:
        """The adapter's live weights, by their names in the file."""
        raise TypeError(f"{type(self).__name__} has no adapter")

    def save_settings(self, folder: Path) -> None:
        """Write the config that other tools need beside the adapter's weights."""
