"""Predicted against reserved memory on a GPU. Downloads nothing. Exits 1 if a job fails or a prediction is 5% off."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import GIB, WORK, model, records

from glmtune.devices.memory import CUDA_CONTEXT

TARGET = 0.05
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


def measured(job, name, device="cuda"):
    """Train, and return the predicted and the reserved memory. The context is outside torch's allocator."""
    weights, tokens, batch, limit, flags = job
    output = WORK / f"gpu-memory-{name}"
    command = [sys.executable, "-m", "glmtune", "train", "--model", model(weights), "--data", records(24, tokens)]
    command += [
        "--output",
        output,
        "--overwrite",
        "--json",
        "--device",
        device,
        "--nproc",
        "1",
        "--sample-replies",
        "0",
    ]
    command += f"--max-length {tokens} --batch-size {batch} --max-steps 3 --memory-limit {limit}GiB {flags}".split()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or "Memory ran out" in done.stderr:
        raise RuntimeError(done.stderr[-2000:])
    result = json.loads(done.stdout)
    predicted, reserved = result["predicted_peak_bytes"] - CUDA_CONTEXT * (device == "cuda"), result["peak_bytes"]
    figures = {"predicted_bytes": predicted, "reserved_bytes": reserved, "error": predicted / reserved - 1}
    return {"job": job, **figures, "train_seconds": result["train_seconds"], "losses": losses(name)}


def losses(name):
    rows = map(json.loads, (WORK / f"gpu-memory-{name}" / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def run(number):
    """Print the job's row, and return whether its prediction held."""
    name, tokens, batch, limit, flags = JOBS[number]
    row = f"| {name} | {batch} x {tokens} | {limit} | {flags and f'`{flags}`'} "
    try:
        found = measured(JOBS[number], number)
    except RuntimeError as error:
        print(f"{row}failed:\n{error}", flush=True)
        return False
    figures = f"{found['predicted_bytes'] / GIB:.2f} | {found['reserved_bytes'] / GIB:.2f} | {found['error']:+.1%}"
    print(f"{row}| {figures} |", flush=True)
    return abs(found["error"]) <= TARGET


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
