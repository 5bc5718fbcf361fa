"""Import DeepSpeed, and place weights under ZeRO 3: each replica holds a run of every weight's values."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed, nn

from glmtune.compat.deepspeed import skip_shared_memory_extension
from glmtune.core.system.extras import import_extra
from glmtune.distributed.replicated import BUCKET_BYTES, DdpPlacement
from glmtune.methods.ptuning import PrefixEncoder
from glmtune.models.forwards import replace_forward, reset_forward
from glmtune.models.loading.placement import Result, allocate
from glmtune.models.network import Network
from glmtune.weights.mapped import copy_by_tiles


@cache
def deepspeed(device_type: str) -> Any:
    """Import DeepSpeed with nothing to compile: a build takes minutes, and an interrupted one hangs later starts."""
    os.environ["DS_ACCELERATOR"] = device_type
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # From each collective.
    with redirect_stdout(sys.stderr):
        library = import_extra("deepspeed", "deepspeed", "--engine deepspeed")
    skip_shared_memory_extension(library)
    library.init_distributed(verbose=False)
    return library


class Zero3Placement(DdpPlacement):
    _is_hooked = _is_gathered = False

    def local(self, tensor: Any) -> Tensor:
        return getattr(tensor, "ds_tensor", tensor).detach()

    def whole_shape(self, weight: Any) -> Sequence[int]:
        return getattr(weight, "ds_shape", weight.shape)

    def put(self, weight: Any, whole: Tensor, local: Tensor | None = None) -> None:
        if not hasattr(weight, "ds_tensor"):
            super().put(weight, whole, local)
            return
        self._world.tick()
        local = self.local(weight) if local is None else local
        own = whole.reshape(-1)[self._replica * len(local) :][: len(local)]
        copy_by_tiles(local[: len(own)], own)
        local[len(own) :] = 0

    def shard_start(self, weight: Any) -> int | None:
        start = super().shard_start(weight)
        return self._replica * len(self.local(weight)) if hasattr(weight, "ds_tensor") else start

    def _run(self, forward: Callable[[], Result]) -> Result:
        if not self._is_hooked and not self._is_gathered:  # Until `release`, since the head comes after this pass.
            _each(self._outside_layers, "all_gather")
            self._is_gathered = True
        return forward()

    def release(self) -> None:
        if self._is_gathered:
            _each(self._outside_layers, "partition")
            self._is_gathered = False

    def chunks(self, targets: int, most: int) -> list[int]:
        """Pad to as many chunks as any rank has: each pass through the head gathers it from all of them."""
        own = super().chunks(targets, most)
        return own + [0] * (int(max(self._world.numbers("the number of chunks", len(own)))) - len(own))

    def drop_gathered(self, weights: Iterable[Any]) -> None:
        """DeepSpeed keeps small weights gathered from one update to the next."""
        for weight in weights:
            if hasattr(weight, "ds_tensor"):
                weight.partition()

    def hand_over(self, modules: nn.Module) -> None:
        """Leave gathering to DeepSpeed's engine, which gathers a module's weights when the module is called."""
        self._is_hooked = True
        self._own_hooks.close()
        linear = import_module("deepspeed.runtime.zero.linear").zero3_linear_wrap
        for module in modules.modules():
            if hasattr(module, "lora_A"):  # The fused pass reads its parts' weights without calling them.
                reset_forward(module)
            if type(module) is nn.Linear:  # torch's own would keep the gathered weight for the backward pass.
                replace_forward(module, lambda layer, input: linear(input, layer.weight, layer.bias))
            if getattr(module, "lora_magnitude_vector", None) or isinstance(module, PrefixEncoder):
                for weight in module.parameters():  # These read their parts' weights without calling them.
                    self._zero.register_external_parameter(module, weight)

    def _allocate(self, network: Network, device: torch.device) -> None:
        self._zero, self._own_hooks = deepspeed(device.type).zero, ExitStack()
        for layer in network.layers:  # One at a time, so that the model is never whole.
            self._adopt(layer, device)
        allocate(network.module, device, skipped=network.layers)
        outside = (weight for weight in network.module.parameters() if not hasattr(weight, "ds_tensor"))
        self._outside_layers = nn.ParameterList(outside)
        self._partition(self._outside_layers)

    def _adopt(self, encoder: nn.Module, device: torch.device) -> None:
        """Shard a layer or the prefix encoder. Until `hand_over`, it is gathered for each of its calls."""
        allocate(encoder, device)
        self._partition(encoder)
        self._own_hooks.enter_context(encoder.register_forward_pre_hook(lambda own, _: _each(own, "all_gather")))
        self._own_hooks.enter_context(encoder.register_forward_hook(lambda own, *_: _each(own, "partition")))

    def _partition(self, module: nn.Module) -> None:
        offload = self._plan.layout.offload
        pinned = offload and self._plan.device.type == "cuda"
        self._zero.Init(module, remote_device="cpu" if offload else None, pin_memory=pinned, dtype=torch.float32)

    def _rows(self, weight: Any, own: Tensor) -> Iterator[Tensor]:
        if not hasattr(weight, "ds_tensor"):  # A buffer.
            yield own
            return
        tile = BUCKET_BYTES // own.itemsize
        for replica, first in enumerate(range(0, weight.ds_numel, len(own))):
            for run in own[: weight.ds_numel - first].split(tile):
                values = run if replica == self._replica else torch.empty_like(run)
                distributed.broadcast(values, src=replica)
                yield values


def _each(module: nn.Module, action: str) -> None:
    for weight in module.parameters():
        getattr(weight, action)()
