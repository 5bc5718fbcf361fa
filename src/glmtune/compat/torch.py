"""torch's private names. Operators that a build may lack are looked up when they are called."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    is_fake,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
make_wrapper_subclass = Tensor._make_wrapper_subclass
softmax_backward = torch._softmax_backward_data
CAST_OP = torch.ops.aten._to_copy.default
ITEM_OP = torch.ops.aten._local_scalar_dense.default


def flash_attention_forward(*arguments: Any, **named: Any) -> tuple[Tensor, ...]:
    """The output, the log-sum-exp of the scores, two tensors of dropout's random state, and a debugging mask."""
    return torch.ops.aten._flash_attention_forward(*arguments, **named)


def flash_attention_backward(*arguments: Any, **named: Any) -> tuple[Tensor, ...]:
    return torch.ops.aten._flash_attention_backward(*arguments, **named)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def new_fake_tensor(
    like: FakeTensor, shape: Any, stride: Any, dtype: torch.dtype, storage: Any = None, offset: int = 0
) -> FakeTensor:
    """A tensor in the mode and on the device of `like`, made without dispatch: a view of `storage`, or with its own."""
    with in_kernel_invocation_manager(like.fake_mode):
        empty = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if storage is not None:
            empty.set_(storage, offset, shape, stride)
    with torch._C._DisableTorchDispatch():
        return FakeTensor(like.fake_mode, empty, like.fake_device)


def is_dispatch_mode_active() -> bool:
    """Whether a `TorchDispatchMode` intercepts this thread's operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def version_of(tensor: Tensor) -> int:
    """How often a tensor, or a view of it, has been changed in place."""
    return tensor._version


def empty_pinned_cache() -> None:
    """Return freed pinned memory to the system. Only builds for a GPU can."""
    getattr(torch._C, "_host_emptyCache", lambda: None)()


def local_shard(dtensor: Any) -> Tensor:
    """This rank's part of a DTensor, in the same memory and without the autograd node that `to_local` adds."""
    return dtensor._local_tensor


def default_store() -> "torch.distributed.Store":
    """The store of the process group that is already running."""
    return torch.distributed.distributed_c10d._get_default_store()


def share_graphs_between_layers() -> None:
    """Stop torch.compile from specializing on a module's integer attributes, such as its layer index."""
    torch._dynamo.config.allow_unspec_int_on_nn_module = True


def compile_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException
