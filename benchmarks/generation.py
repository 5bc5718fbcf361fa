"""`predict` against transformers' `generate` and llama.cpp's server. Exits 1 if replies differ or on a miss."""

import argparse
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import speed
from harness import HERE, WORK, glmtune, model, python

GLMTUNE, TRANSFORMERS, LLAMA_CPP = "glmtune predict", "transformers, one padded batch", "llama.cpp server, all slots"


@dataclass
class Job:
    records: str
    new_tokens: int
    times_transformers: float


JOBS = {"chat": Job("alpaca", 64, 1.5), "sql": Job("spider", 24, 4)}


def prompts_of(name, files):
    """The records of the training benchmark's job of this name, without their replies."""
    rows = json.loads(speed.records_of(speed.JOBS[name], files, WORK).read_text())
    return [row.get("prompt") or "\n".join(filter(None, [row["instruction"], row["input"]])) for row in rows]


def with_glmtune(data, job):
    output = data.with_name("predictions.jsonl")
    flags = f"--max-new-tokens {job.new_tokens} --dtype float32 --device cpu --overwrite".split()
    result = glmtune("predict", "--model", model("smollm"), "--data", data, "--output", output, *flags).result
    replies = [json.loads(line)["prediction"] for line in output.read_text(encoding="utf-8").split("\n") if line]
    return {"seconds": result["generate_seconds"], "tokens": result["generated_tokens"], "replies": replies}


def with_rival(script, data, job, *more):
    return python(HERE / "rivals" / script, model("smollm"), data, job.new_tokens, *more).result


def gguf_file():
    folder = WORK / "smollm-f32"
    if not (folder / "model.gguf").exists():
        glmtune("export", "--model", model("smollm"), "--output", folder, "--format", "gguf", "--gguf-type", "f32")
    return folder / "model.gguf"


def compare(name, job, chosen):
    """Yields what went wrong."""
    data = WORK / "generation" / name / "prompts.jsonl"
    data.parent.mkdir(parents=True, exist_ok=True)
    prompts = prompts_of(name, chosen)
    data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    contenders = {
        GLMTUNE: lambda: with_glmtune(data, job),
        TRANSFORMERS: lambda: with_rival("generate_with_transformers.py", data, job),
    }
    if chosen.llama_server:
        arguments = data, job, chosen.llama_server, gguf_file()
        contenders[LLAMA_CPP] = lambda: with_rival("generate_with_llama_cpp.py", *arguments)
    runs = {contender: [] for contender in contenders}
    for _ in range(chosen.rounds):  # In turn, so that a slow spell of the machine falls on all.
        for contender, run in contenders.items():
            runs[contender].append(run())
            print(f"{name}, {contender}: {runs[contender][-1]['seconds']:.1f} s", file=sys.stderr, flush=True)

    print(f"\n{name}: {len(prompts)} prompts, up to {job.new_tokens} new tokens. Medians of {chosen.rounds}.\n")
    print("| | Seconds | Range | Ratio | Tokens/s | Equal replies |\n|---|---|---|---|---|---|")
    seconds = {contender: [run["seconds"] for run in own] for contender, own in runs.items()}
    for contender, own in runs.items():
        equal, each = min(equal_replies(run, runs[TRANSFORMERS][0]) for run in own), seconds[contender]
        ratio = median(each) / median(seconds[GLMTUNE])
        print(
            f"| {contender} | {median(each):.1f} | {min(each):.1f} to {max(each):.1f} | {ratio:.2f} "
            f"| {own[0]['tokens'] / median(each):.0f} | {equal} of {len(prompts)} |",
            flush=True,
        )
        if equal < len(prompts):
            yield f"{name}: {len(prompts) - equal} replies of {contender} differ from transformers'"
        if contender == TRANSFORMERS and ratio < job.times_transformers:
            yield f"{name}: glmtune is {ratio:.2f} times as fast as transformers, not {job.times_transformers}"


def equal_replies(run, reference):
    """Tools differ in whether they keep the spaces around a reply, and half a character where it is cut off."""
    pairs = zip(run["replies"], reference["replies"], strict=True)
    return sum(len({each.rstrip("\ufffd").strip() for each in pair}) == 1 for pair in pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--alpaca", type=Path, help="LLaMA-Factory's alpaca_en_demo.json, for `chat`")
    parser.add_argument("--spider", type=Path, help="Spider as JSONL with context, question and answer, for `sql`")
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), help="its path (default: on PATH)")
    parser.add_argument("--rounds", type=int, default=3)
    chosen = parser.parse_args()
    for name in (names := chosen.jobs or list(JOBS)):
        if name not in JOBS:
            parser.error(f"there is no job {name}")
        if not getattr(chosen, JOBS[name].records):
            parser.error(f"`{name}` needs --{JOBS[name].records}")
    if not chosen.llama_server:
        print("llama.cpp is left out. Install it from conda-forge, and give --llama-server.", file=sys.stderr)
    elif not shutil.which(chosen.llama_server):
        parser.error(f"{chosen.llama_server} is not a program")
    WORK.mkdir(parents=True, exist_ok=True)
    sys.exit("\n".join(fault for name in names for fault in compare(name, JOBS[name], chosen)) or 0)
