"""Predicted against measured peak resident memory, and the memory targets. Exits 1 if one is missed."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

from harness import GIB, MIB, WORK, glmtune, last_plan, logged, model, records, train, train_on_ranks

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
# The same for the other tasks. A teacher is named as a model is.
TASK_JOBS = [
    ("smollm", 256, 2, "--task dpo"),
    ("qwen3", 768, 1, "--task dpo --no-share-starts"),
    ("qwen3", 768, 1, "--task dpo --no-share-starts --memory-limit 1.2GiB"),
    ("gpt2", 128, 2, "--task dpo --method full"),
    ("qwen3", 256, 4, "--task kto"),
    ("qwen3", 128, 2, "--task grpo --reward pattern=a --beta 0.04 --group-size 4 --max-new-tokens 32"),
    ("qwen3", 256, 2, "--task distill --teacher llama"),
    ("gpt2", 128, 2, "--task distill --teacher qwen3 --method full --cross-entropy-share 0.5"),
    ("smollm", 128, 2, "--task distill --teacher smollm --teacher-quantize int8"),
    ("gpt2", 128, 4, "--task distill --teacher llama --memory-limit 1.5GiB"),
]
SHARDED_JOBS = [("llama", 128, "full"), ("llama", 128, "lora"), ("qwen3", 256, "full"), ("qwen3", 256, "lora")]
ENGINES = {"FSDP2": "--engine fsdp", "ZeRO 3": "--zero-stage 3"}
GLM_45_AIR = {
    **{"model_type": "glm4_moe", "torch_dtype": "bfloat16", "vocab_size": 151552, "max_position_embeddings": 131072},
    **{"num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944, "tie_word_embeddings": False},
    **{"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True},
    **{"partial_rotary_factor": 0.5, "use_qk_norm": False, "first_k_dense_replace": 1, "moe_intermediate_size": 1408},
    **{"n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1},
}


def predictions(jobs=JOBS):
    print("| Model | Tokens | Options | Predicted GiB | Measured GiB | Error |\n|---|---|---|---|---|---|")
    for name, tokens, batch, flags in jobs:
        own = re.sub(r"(?<=--teacher )\S+", lambda teacher: str(model(teacher[0])), flags)
        data = _judged(records(20, tokens)) if re.search("--task (dpo|kto)", flags) else records(20, tokens)
        run = train(model(name), data, f"--max-length {tokens} --batch-size {batch} --max-steps 2 {own}")
        predicted = run.result["predicted_peak_bytes"]
        error = predicted / run.peak_bytes - 1
        figures = f"{predicted / GIB:.2f} | {run.peak_bytes / GIB:.2f} | {error:+.1%}"
        print(f"| {name} | {batch} x {tokens} | {flags and f'`{flags}`'} | {figures} |", flush=True)
        limit = flags.partition("--memory-limit ")[2].removesuffix("GiB")
        yield abs(error) <= 0.05 and (not limit or run.peak_bytes <= float(limit) * GIB)


def tasks():
    yield from predictions(TASK_JOBS)


def sharded():
    print("| Engine | Model | Tokens | Method | Predicted GiB | Each rank's GiB | Error |\n" + "|---" * 7 + "|")
    for (name, tokens, method), engine in product(SHARDED_JOBS, ENGINES):
        flags = f"--method {method} --max-length {tokens} --batch-size 2 --max-steps 1 --memory-limit 4.5GiB"
        result, peaks = train_on_ranks(2, model(name), records(20, tokens), f"{flags} {ENGINES[engine]}")
        predicted = result["predicted_peak_bytes"]
        error, each = predicted / max(peaks) - 1, ", ".join(f"{peak / GIB:.2f}" for peak in peaks)
        figures = f"{predicted / GIB:.2f} | {each} | {error:+.1%}"
        print(f"| {engine} | {name} | 2 x {tokens} | {method} | {figures} |", flush=True)
        yield all(abs(predicted / peak - 1) <= 0.08 for peak in peaks)


def limited(alpaca):
    """SmolLM2's chat job."""
    flags = "--batch-size 8 --max-length 512 --epochs 1"
    yield from _beside_unlimited("32 Alpaca records", model("smollm"), _first(32, alpaca), flags, 1.25, most_time=1.6)


def streamed():
    """A Llama of 3 GiB in 1.25 GiB, and then the other commands on its adapter."""
    data, flags = records(4, 128), "--batch-size 4 --max-length 128 --max-steps 4"
    yield from _beside_unlimited("A Llama of 3 GiB", model("llama-3gib"), data, flags, 1.25, most_time=1.7)
    yield from _other_commands("A Llama of 3 GiB", records(1, 128), 1.25 * GIB)


def granite(alpaca):
    run = train(model("granite"), _first(2, alpaca), "--batch-size 2 --max-steps 1 --memory-limit 1.25GiB")
    yield from _within(f"Granite-3.1-1B-A400M, {run.result['tokens']} tokens", run, 1.25)


def unquantized():
    """ChatGLM-6B's full shape, stored in float16."""
    flags = "--method ptuning --prefix-length 128 --batch-size 1 --max-length 64 --max-steps 1 --memory-limit 3GiB"
    yield from _within("ChatGLM-6B at full size, P-tuning", train(model("chatglm-6b"), records(2, 128), flags), 3)


def longest_example():
    """Four layers of SmolLM2's width."""
    peaks = {}
    for tokens in (8192, 16384, 32768):
        flags = f"--max-length {tokens} --max-steps 1 --memory-limit 2GiB"
        run = train(model("smollm-short"), records(1, 33000, 0.95), flags)
        peaks[tokens] = run.peak_bytes
        yield from _within(f"One example of {run.result['tokens']} tokens", run, 2)
        yield _met("no token is left out", run.result["tokens"] >= tokens - 1)
    growth = [peaks[2 * tokens] / peaks[tokens] for tokens in (8192, 16384)]
    yield _met(f"twice the length takes {growth[0]:.2f} and {growth[1]:.2f} times the memory", max(growth) <= 2)


def air():
    """The plan for GLM-4.5-Air with LoRA on one 24 GiB card, from its config alone."""
    folder = WORK / "glm-4.5-air"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(GLM_45_AIR))
    found = glmtune("plan", "--model", folder, "--device", "cuda", "--memory-limit", "24GiB").result
    peak, host, disk = (found[f"{where}_bytes"] / GIB for where in ("peak", "host", "disk"))
    print(f"GLM-4.5-Air: {found['plan']['summary']}.", *found["costs"], sep="\n  ")
    yield _met(f"{peak:.1f} GiB on the card, {host:.1f} GiB of host memory, {disk:.1f} GiB of disk", found["fits"])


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
    yield from _other_commands("A vocabulary of 250,000", data, 730 * MIB)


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


def _beside_unlimited(what, folder, data, flags, limit, most_time):
    free = train(folder, data, flags)
    _say(f"{what}, no limit", free)
    _say_steps()
    expected = {metric: logged(metric) for metric in ("loss", "grad_norm")}
    held = train(folder, data, f"{flags} --memory-limit {limit}GiB")
    yield from _within(f"{what}, under {limit} GiB", held, limit)
    _say_steps()
    for metric, values in expected.items():
        difference = max(abs(one - other) for one, other in zip(values, logged(metric), strict=True))
        yield _met(f"{metric} differs by at most {difference:.1e}", difference <= 1e-4)
    ratio = held.result["train_seconds"] / free.result["train_seconds"]
    yield _met(f"{ratio:.2f} times the time, against a target of {most_time}", ratio <= most_time)


def _within(what, run, limit):
    _say(what, run)
    print(f"  plan: {json.dumps({key: value for key, value in last_plan().items() if value})}")
    error = run.result["predicted_peak_bytes"] / run.peak_bytes - 1
    yield _met(f"the peak is under {limit} GiB", run.peak_bytes <= limit * GIB)
    yield _met(f"the prediction is off by {error:+.1%}", abs(error) <= 0.05)


def _other_commands(what, data, limit):
    """Run them on the last run's adapter."""
    others = {
        "eval": ["--data", data, "--max-length", 128],
        "chat": ["--prompt", "hello", "--max-new-tokens", 8],
        "export": ["--output", WORK / "export", "--overwrite"],
    }
    for command, flags in others.items():
        run = glmtune(command, "--adapter", WORK / "run" / "final", *flags, "--memory-limit", f"{limit / MIB:.0f}MiB")
        yield _met(f"{what}, {command}: {run.peak_bytes / GIB:.3f} GiB in {run.seconds:.0f} s", run.peak_bytes <= limit)
    shutil.rmtree(WORK / "export")


def _first(count, alpaca):
    data = WORK / f"alpaca-{count}.json"
    data.write_text(json.dumps(json.loads(alpaca.read_text(encoding="utf-8"))[:count]))
    return data


def _judged(data):
    """The records as pairs, in which a record's rejected reply is that of the record before it."""
    rows, pairs = (
        [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()],
        WORK / f"pairs-{data.name}",
    )
    judged = (
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": rows[place - 1]["response"]}
        for place, row in enumerate(rows)
    )
    pairs.write_text("".join(json.dumps(pair) + "\n" for pair in judged))
    return pairs


def _met(target, is_met):
    print(f"  {'met' if is_met else 'MISSED'}: {target}", flush=True)
    return bool(is_met)


def _say_steps():
    print(f"  steps: {', '.join(f'{seconds:.1f}' for seconds in logged('seconds'))} s")


def _say(what, run):
    peaks = f"{run.peak_bytes / GIB:.3f} GiB (predicted {run.result['predicted_peak_bytes'] / GIB:.3f})"
    print(f"{what}: {peaks}, {run.result['train_seconds']:.0f} s of training, {run.seconds:.0f} s in all.", flush=True)


if __name__ == "__main__":
    every = predictions, tasks, sharded, limited, streamed, granite, unquantized, longest_example, air
    every += long_example, evaluation_size, large_vocabulary, huge_record, full_size
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__, epilog="`unquantized` and `full_size` write a 12 GB model.")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: the first)")
    parser.add_argument("--alpaca", type=Path, help="LLaMA-Factory's alpaca_en_demo.json, for `limited` and `granite`")
    chosen = parser.parse_args()
    if set(chosen.parts) - set(parts) or ({"limited", "granite"} & set(chosen.parts) and not chosen.alpaca):
        parser.error("name known parts, and give --alpaca for `limited` and `granite`")
    WORK.mkdir(parents=True, exist_ok=True)
    parts |= {part.__name__: partial(part, chosen.alpaca) for part in (limited, granite)}
    met = [each for name in chosen.parts or ["predictions"] for each in parts[name]()]
    sys.exit(0 if all(met) else f"{met.count(False)} of {len(met)} targets missed.")
