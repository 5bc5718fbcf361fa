"""Predicted against reserved memory on a GPU. Downloads nothing. Exits 1 if a job fails or a prediction is 5% off."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import GIB, WORK, model, records

from glmtune.devices.memory import CUDA_CONTEXT

# Model, tokens in an example, batch size, the limit in GiB, and the other options.
JOBS = [
    ("glm4-wide", 1024, 8, 24, ""),
    ("glm4-wide", 1024, 8, 9, ""),
    ("glm4-wide", 16384, 1, 16, "--recompute"),
    ("glm4-wide", 1024, 4, 12, "--quantize nf4"),
    ("glm4-wide", 512, 4, 24, "--dora"),
    ("glm4-wide", 1024, 4, 40, "--method full --optimizer adamw-8bit"),
    ("moe-wide", 1024, 8, 16, ""),
    ("moe-wide", 1024, 8, 16, "--lora-experts"),
    ("moe-wide", 1024, 4, 10, "--lora-experts --quantize int8"),
    ("chatglm-wide", 1024, 4, 16, "--method ptuning"),
    ("chatglm-wide", 1024, 4, 8, "--method ptuning --quantize int4"),
    ("chatglm3-wide", 1024, 4, 24, "--method freeze"),
]


def run(number):
    """Print the job's row, and return whether its prediction held. The context is outside torch's allocator."""
    name, tokens, batch, limit, flags = JOBS[number]
    command = [sys.executable, "-m", "glmtune", "train", "--model", model(name), "--data", records(24, tokens)]
    command += ["--output", WORK / f"gpu-memory-{number}", "--overwrite", "--json", "--device", "cuda", "--nproc", "1"]
    command += f"--max-length {tokens} --batch-size {batch} --max-steps 3 --memory-limit {limit}GiB {flags}".split()
    done, row = subprocess.run(command, capture_output=True, text=True), f"| {name} | {batch} x {tokens} | {limit} "
    if done.returncode or "Memory ran out" in done.stderr:
        print(f"{row}| {flags} failed:\n{done.stderr[-2000:]}", flush=True)
        return False
    result = json.loads(done.stdout)
    predicted, reserved = result["predicted_peak_bytes"] - CUDA_CONTEXT, result["peak_bytes"]
    error = predicted / reserved - 1
    print(
        f"{row}| {flags and f'`{flags}`'} | {predicted / GIB:.2f} | {reserved / GIB:.2f} | {error:+.1%} |", flush=True
    )
    return abs(error) <= 0.05


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", type=int, help=f"numbers below {len(JOBS)} (default: all)")
    parser.add_argument("--at-once", type=int, default=1, help="jobs that share the GPU, if it holds their limits")
    chosen = parser.parse_args()
    numbers = chosen.jobs or range(len(JOBS))
    with ThreadPoolExecutor(chosen.at_once) as pool:
        made = [pool.submit(model, name) for name in {JOBS[number][0] for number in numbers}]
        made += [pool.submit(records, 24, tokens) for tokens in {JOBS[number][1] for number in numbers}]
        for each in made:
            each.result()
        print("| Model | Tokens | Limit, GiB | Options | Predicted GiB | Reserved GiB | Error |\n" + "|---" * 7 + "|")
        held = list(pool.map(run, numbers))
    sys.exit(0 if all(held) else f"{held.count(False)} of {len(held)} jobs missed.")
