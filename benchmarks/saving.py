"""Each process's peak memory while training and while saving, on a sharded model of 310M weights. Linux only."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from harness import GIB, WORK, model, records

ENGINES = {"FSDP2": {"engine": "fsdp"}, "ZeRO 3": {"zero_stage": 3}}


def work(options):
    """The kernel's high-water mark is read and reset whenever the phase changes."""
    import glmtune
    from glmtune.distributed.context import DistributedContext

    peaks, begin = defaultdict(int), DistributedContext.begin

    def measuring(world, phase):
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        peaks[world.phase] = max(peaks[world.phase], peak)
        Path("/proc/self/clear_refs").write_text("5")
        begin(world, phase)

    DistributedContext.begin = measuring
    peaks["predicted"] = glmtune.train(**options)["predicted_peak_bytes"]
    (WORK / f"peaks-{os.environ['RANK']}.json").write_text(json.dumps(peaks))


def compare():
    columns = "predicted", "loading", "training", "saving"
    print(f"| Engine | Rank | {' | '.join(f'{name.title()} GiB' for name in columns)} |\n{'|---' * 6}|")
    job = {"model": str(model("llama")), "data": str(records(20, 128)), "output": str(WORK / "run"), "overwrite": True}
    job |= {"method": "full", "max_length": 128, "batch_size": 2, "max_steps": 1, "memory_limit": "5GiB"}
    for name, engine in ENGINES.items():
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        subprocess.run([*launcher, __file__, json.dumps(job | engine)], check=True)
        for rank in (0, 1):
            peaks = json.loads((WORK / f"peaks-{rank}.json").read_text())
            print(f"| {name} | {rank} | {' | '.join(f'{peaks[each] / GIB:.2f}' for each in columns)} |", flush=True)
            yield peaks["saving"] <= peaks["training"]


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(json.loads(sys.argv[1]))
    else:
        sys.exit(0 if all(list(compare())) else "Saving raised a peak.")
