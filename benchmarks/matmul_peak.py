"""The best rate of a large matrix product: float32 on a CPU, bfloat16 on a GPU. Run as a script: DEVICE."""

import json
import sys
import time

import torch

device = sys.argv[1]
size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
ways = [lambda: torch.mm(left, right, out=product)]
if device == "cpu" and torch.backends.mkldnn.is_available():  # The faster of the two depends on the processor.
    ways.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
seconds = []
for multiply in ways * 15:
    started = time.perf_counter()
    multiply()[0, 0].item()  # Reading it waits for a GPU.
    seconds.append(time.perf_counter() - started)
print(json.dumps({"flops": 2 * size**3 / min(seconds)}))
