"""Run each kernel's self-check, which a job would run before the kernel's first use."""

from importlib.util import find_spec
from typing import Any

from glmtune.commands.check.bench import Bench
from glmtune.commands.check.catalogue import Outcome, verdict
from glmtune.ops import chunked_head, matmul, pointwise
from glmtune.ops.attention.decoding import DECODING
from glmtune.ops.attention.registry import ATTENTION
from glmtune.ops.experts.grouped import GROUPED_MATMUL
from glmtune.ops.kernels import Operation, Sizes
from glmtune.ops.recurrent.registry import DELTA_RULE
from glmtune.ops.triton.registration import why_unavailable
from glmtune.weights.quantization.kernels import DEQUANTIZE, MATMUL

_NF4 = ((4, 1),)
OPERATIONS: dict[str, tuple[Operation[Any], list[Sizes], str | None]] = {
    # With the sizes to try, and the package of a kernel that is an extra.
    "attention": (ATTENTION, [((128, 128),)], None),
    "decoding": (DECODING, [((3,),)], None),
    "matmul": (matmul.LINEAR, [()], None),
    "norm": (pointwise.NORM, [()], None),
    "rotary": (pointwise.ROTATE, [()], "triton"),
    "gate": (pointwise.GATE, [((13696,),)], "liger_kernel"),
    "cross-entropy": (chunked_head.SCORE, [()], "triton"),
    "dequantize": (DEQUANTIZE, [((8,),), ((4,),)], "triton"),
    "dequantizing-matmul": (MATMUL, [((8, 0),), ((4, 0),), _NF4], "triton"),
    "grouped-matmul": (GROUPED_MATMUL, [()], None),
    "delta-rule": (DELTA_RULE, [((2, 128), (2, 128), (2, 1))], "fla"),
}


def self_check(bench: Bench, name: str) -> Outcome:
    (operation, all_sizes, package), device, dtype = OPERATIONS[name], bench.device, bench.dtype
    if not (kernel := next((each for each in operation.kernels if each.device_type == device.type), None)):
        return Outcome("skipped", f"only for {'a GPU' if device.type == 'cpu' else 'a CPU'}")
    if dtype not in kernel.tolerances:
        return Outcome("skipped", f"not for {bench.dtype_name}")
    if not kernel.suits(device, all_sizes[0]):
        if package == "fla" and not find_spec(package):
            return Outcome("skipped", "fla is not installed. In glmtune's folder: pip install '.[fla]'")
        return Outcome("skipped", (package and why_unavailable(device, package)) or "not for this processor")
    tried = [sizes for sizes in all_sizes if sizes != _NF4 or find_spec("bitsandbytes")]
    errors, tolerance = (
        [operation.difference(kernel, device, dtype, sizes) for sizes in tried],
        kernel.tolerances[dtype],
    )
    holds, shown = all(error <= tolerance for error in errors), ", ".join(f"{error:.1e}" for error in errors)
    return verdict(holds, f"{kernel.name} is within {shown} of the plain form (limit {tolerance:.0e})")
