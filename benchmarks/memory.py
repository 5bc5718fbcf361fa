"""Predicted against measured peak resident memory, and the memory targets. Exits 1 if one is missed."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from harness import GIB, MIB, WORK, glmtune, logged_losses, model, records, train

# Model, tokens in an example, batch size, and the other options.
JOBS = [
    ("smollm", 256, 2, ""),
    ("smollm", 128, 4, "--method ptuning --prefix-length 32"),
    ("smollm", 128, 2, "--method full"),
    ("smollm", 256, 2, "--quantize nf4 --recompute"),
    ("smollm", 128, 2, "--dora --dtype bfloat16"),
    ("chatglm", 512, 2, ""),
    ("chatglm", 128, 4, "--method ptuning --quantize int4"),
    ("chatglm", 256, 2, "--method ptuning --prefix-projection --recompute"),
    ("chatglm", 128, 2, "--method full --optimizer adamw-8bit"),
    ("chatglm3", 1024, 1, "--quantize int8 --memory-limit 0.9GiB"),
    ("chatglm3", 256, 4, "--method freeze"),
    ("glm", 512, 4, "--method full --memory-limit 1.5GiB"),
    ("glm", 64, 2, "--lora-rank 64"),
    ("qwen3", 2048, 1, "--recompute"),
    ("gpt2", 256, 4, "--eval-fraction 0.2"),
]


def predictions():
    print("| Model | Tokens | Options | Predicted GiB | Measured GiB | Error |\n|---|---|---|---|---|---|")
    for name, tokens, batch, flags in JOBS:
        run = train(
            model(name), records(20, tokens), f"--max-length {tokens} --batch-size {batch} --max-steps 2 {flags}"
        )
        predicted = run.result["predicted_peak_bytes"]
        error = predicted / run.peak_bytes - 1
        figures = f"{predicted / GIB:.2f} | {run.peak_bytes / GIB:.2f} | {error:+.1%}"
        print(f"| {name} | {batch} x {tokens} | {flags and f'`{flags}`'} | {figures} |", flush=True)
        limit = flags.partition("--memory-limit ")[2].removesuffix("GiB")
        yield abs(error) <= 0.05 and (not limit or run.peak_bytes <= float(limit) * GIB)


def limited(alpaca):
    data = WORK / "alpaca-32.json"
    data.write_text(json.dumps(json.loads(alpaca.read_text(encoding="utf-8"))[:32]))
    losses = []
    for limit in ("", "--memory-limit 1.25GiB"):
        run = train(model("smollm"), data, f"--batch-size 8 --max-length 512 --epochs 1 {limit}")
        losses.append(logged_losses())
        _say(f"32 Alpaca records, {limit or 'no limit'}", run)
    difference = max(abs(free - held) for free, held in zip(*losses, strict=True))
    print(f"Their losses differ by at most {difference:.1e}.")
    yield run.peak_bytes <= 1.25 * GIB and difference <= 1e-4


def long_example():
    run = train(model("smollm"), records(1, 9000, 0.01), "--max-length 8192 --max-steps 1 --memory-limit 2GiB")
    _say(f"One example of {run.result['tokens']} tokens", run)
    yield run.peak_bytes < 2 * GIB


def evaluation_size():
    peaks = []
    for count in (20, 200):
        flags = f"--max-length 128 --batch-size 8 --max-steps 1 --eval-data {records(count, 128)}"
        run = train(model("gpt2"), records(20, 128), flags)
        _say(f"{count} evaluation records", run)
        peaks.append(run.peak_bytes)
    yield peaks[1] <= 1.01 * peaks[0]


def large_vocabulary():
    """Every command, since each loads or checks the model in its own way."""
    folder, data, limit = model("qwen2"), records(20, 128), "--memory-limit 730MiB"
    run = train(folder, data, f"--max-length 128 --max-steps 2 {limit}")
    _say("A vocabulary of 250,000, train", run)
    yield run.peak_bytes <= 730 * MIB
    others = {
        "eval": ["--data", data, "--max-length", 128],
        "chat": ["--prompt", "hello", "--max-new-tokens", 8],
        "export": ["--output", WORK / "export", "--overwrite"],
    }
    for command, flags in others.items():
        run = glmtune(command, "--adapter", WORK / "run" / "final", *flags, *limit.split())
        print(f"A vocabulary of 250,000, {command}: {run.peak_bytes / GIB:.3f} GiB.", flush=True)
        yield run.peak_bytes <= 730 * MIB


def huge_record():
    data = WORK / "huge.jsonl"
    text = json.loads(records(1, 1000).read_text(encoding="utf-8"))["prompt"] + " "
    record = {"prompt": text * (2_400_000 // len(text.encode()) + 1), "response": text[:100]}
    data.write_text(json.dumps(record, ensure_ascii=False) + "\n", encoding="utf-8")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GLMTUNE_CACHE=cache):
        run = train(model("tiny"), data, "--max-length 256 --max-steps 1 --memory-limit 600MiB")
    _say(f"One record of {data.stat().st_size / 1e6:.1f} MB", run)
    yield run.peak_bytes <= 600 * MIB


def full_size():
    flags = "--quantize int4 --method ptuning --prefix-length 128 --batch-size 2 --max-length 128 --max-steps 1"
    run = train(model("chatglm-6b"), records(2, 128), f"{flags} --memory-limit 5.5GiB")
    _say("ChatGLM-6B at full size, int4, P-tuning", run)
    yield run.peak_bytes <= 5.5 * GIB


def _say(what, run):
    peaks = f"{run.peak_bytes / GIB:.3f} GiB (predicted {run.result['predicted_peak_bytes'] / GIB:.3f})"
    print(f"{what}: {peaks}, {run.result['train_seconds']:.0f} s of training, {run.seconds:.0f} s in all.", flush=True)


if __name__ == "__main__":
    every = predictions, limited, long_example, evaluation_size, large_vocabulary, huge_record, full_size
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; the last writes 12 GB (default: the first)")
    parser.add_argument("--alpaca", type=Path, help="LLaMA-Factory's alpaca_en_demo.json, for `limited`")
    chosen = parser.parse_args()
    if set(chosen.parts) - set(parts) or ("limited" in chosen.parts and not chosen.alpaca):
        parser.error("name known parts, and give --alpaca for `limited`")
    WORK.mkdir(parents=True, exist_ok=True)
    parts["limited"] = lambda: limited(chosen.alpaca)
    met = [each for name in chosen.parts or ["predictions"] for each in parts[name]()]
    sys.exit(0 if all(met) else f"{met.count(False)} of {len(met)} targets missed.")
