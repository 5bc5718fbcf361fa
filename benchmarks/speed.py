"""Training speed against TRL, LLaMA-Factory and plain loops. Exits 1 if they disagree or a target is missed."""

import argparse
import compileall
import json
import random
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import contenders
from contenders import (
    BUCKETED,
    GLMTUNE,
    LLAMA_FACTORY,
    PADDED,
    TRL_ALL_REPLIES,
    TRL_ONE_BY_ONE,
    TRL_PAIR_BY_PAIR,
    TRL_WHOLE_BATCH,
    UNPADDED,
    UNPADDED_DPO,
    Contender,
)
from harness import GIB, HERE, WORK, glmtune, model, python, uneven_records

RECIPE = {"epochs": 1, "learning_rate": 2e-4, "schedule": "constant", "warmup_steps": 0}
# Relative, for the loss and for the gradient's norm, at every step.
TOLERANCES = {"cpu": (1e-3, 1e-2), "cuda": (1e-2, 1e-1)}
TIME_ERROR = 0.25
"""How far the time that `plan` gives may be from the measured one, on a CPU."""


@dataclass
class Job:
    model: str
    records: str | int
    """The option that names their file, or how many to make up."""
    options: dict
    rivals: list[Contender]
    times_the_fastest: float = 1.0
    times: dict[Contender, float] = field(default_factory=dict)
    count: int = 32
    """How many of the file's records are used."""
    memory_error: float | None = None
    """How far the predicted peak may be from the measured one."""


PREFIX = {"method": "ptuning", "prefix_length": 128}
ON_A_GPU = {"batch_size": 32, "device": "cuda", "dtype": "bfloat16"}
ATTENTION = {"batch_size": 8, "lora_targets": "q_proj,k_proj,v_proj,o_proj"}
DPO = {"task": "dpo", "beta": 0.1, "batch_size": 8}
KTO = {"task": "kto", "beta": 0.1, "batch_size": 4, "max_length": 512}
JOBS = {
    "chat": Job(
        "smollm",
        "alpaca",
        {"batch_size": 8},
        [LLAMA_FACTORY, TRL_ONE_BY_ONE, TRL_WHOLE_BATCH],
        2,
        {TRL_WHOLE_BATCH: 4},
    ),
    "sql": Job("smollm", "spider", {"batch_size": 32}, [LLAMA_FACTORY, TRL_ONE_BY_ONE], 5.5, count=64),
    "dpo-sql": Job("smollm", "spider", DPO, [UNPADDED_DPO], 4, count=16, memory_error=0.05),
    "dpo-chat": Job("smollm", "pairs", DPO, [TRL_PAIR_BY_PAIR], 2.5, count=16, memory_error=0.05),
    # TRL takes the reference point over a micro-batch, so it agrees only with the whole batch in one.
    "kto": Job("smollm", "labelled", KTO, [TRL_ALL_REPLIES], count=12, memory_error=0.05),
    "moe": Job("granite", "alpaca", ATTENTION, [UNPADDED], 1.5, count=8, memory_error=0.05),
    "moe-experts": Job(
        "granite", "alpaca", ATTENTION | {"lora_experts": True}, [UNPADDED], 3, count=8, memory_error=0.05
    ),
    "chatglm-lora": Job("chatglm", 8, {"batch_size": 4}, [PADDED]),
    "chatglm-ptuning": Job("chatglm", 8, {"batch_size": 4} | PREFIX, [PADDED]),
    "gpu-glm4": Job("glm4-9b", 320, ON_A_GPU, [BUCKETED]),
    "gpu-moe": Job("moe-wide", 640, ON_A_GPU | ATTENTION | {"batch_size": 32}, [BUCKETED]),
    "gpu-chatglm-lora": Job("chatglm-wide", 640, ON_A_GPU, [PADDED]),
    "gpu-chatglm-ptuning": Job("chatglm-wide", 640, ON_A_GPU | PREFIX, [PADDED]),
    "gpu-chatglm3-lora": Job("chatglm3-wide", 640, ON_A_GPU, [PADDED]),
}
ON_A_CPU = [name for name, job in JOBS.items() if "device" not in job.options]


def records_of(job, files, folder):
    if isinstance(job.records, int):
        return uneven_records(job.records)
    text = getattr(files, job.records).read_text(encoding="utf-8")
    rows = (spider_rows(text, job.options.get("task")) if job.records == "spider" else json.loads(text))[: job.count]
    path = folder / "records.json"
    path.write_text(json.dumps(rows))
    return path


def spider_rows(text, task):
    """For DPO, the rejected reply is the answer to another question."""
    rows = [json.loads(line) for line in text.split("\n") if line]
    random.Random(0).shuffle(rows)
    prompts, answers = [f"{row['context']}\n{row['question']}" for row in rows], [row["answer"] for row in rows]
    if task == "dpo":
        return [
            {"prompt": prompt, "chosen": answer, "rejected": other}
            for prompt, answer, other in zip(prompts, answers, answers[::-1], strict=True)
        ]
    return [{"prompt": prompt, "response": answer} for prompt, answer in zip(prompts, answers, strict=True)]


def prepared(name, job, files):
    """The job's folder, its options, and how much work it is."""
    folder = WORK / "speed" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    options = {"model": str(model(job.model)), "data": str(records_of(job, files, folder)), "device": "cpu"}
    options |= RECIPE | job.options
    (folder / "options.json").write_text(json.dumps(options))
    work = python(
        HERE / "workload.py", folder, *["--for-peers"] * any(rival.packages or rival.is_stock for rival in job.rivals)
    ).result
    return folder, options, work


def compare(name, job, files, rounds):
    """Yields what went wrong."""
    folder, options, work = prepared(name, job, files)
    runs, peaks, plans = {contender: [] for contender in (GLMTUNE, *job.rivals)}, [], []
    for _ in range(rounds):  # In turn, so that a slow spell of the machine falls on all.
        plans.append(glmtune("plan", *(f"--{option}={value}" for option, value in options.items())).result)
        for contender, own in runs.items():
            # Before each, so that none inherits the pages that the last has just freed, which are quicker to touch.
            peaks.append(python(HERE / "matmul_peak.py", options["device"]).result["flops"])
            own.append(contenders.run(contender, folder))
            print(f"{name}, {contender.name}: {own[-1].seconds:.1f} s", file=sys.stderr, flush=True)

    print(f"\n{name}: {work['tokens']:,} tokens, {runs[GLMTUNE][0].shared_tokens:,} of them shared.", end=" ")
    print(f"Medians of {rounds}. The matmul peak is {max(peaks) / 1e9:,.0f} GFLOP/s.\n")
    show(runs, work, max(peaks))
    yield from (f"{name}: {fault}" for fault in disagreements(runs, TOLERANCES[options["device"]]))
    yield from (f"{name}: {fault}" for fault in misses(runs, job))
    yield from (f"{name}: {fault}" for fault in mistimed(runs[GLMTUNE], plans, options["device"]))


def middle(runs, figure):
    return median(getattr(run, figure) for run in runs)


def show(runs, work, peak):
    print("| | Seconds | Range | Ratio | Peak GiB | First step, s | Share of the peak |\n|---|---|---|---|---|---|---|")
    for contender, own in runs.items():
        seconds, each = middle(own, "seconds"), [run.seconds for run in own]
        flops = work["flops_of_a_token"] * (work["tokens"] - own[0].shared_tokens) + work["flops_of_the_head"]
        print(
            f"| {contender.name} | {seconds:.1f} | {min(each):.1f} to {max(each):.1f} "
            f"| {seconds / middle(runs[GLMTUNE], 'seconds'):.2f} | {middle(own, 'peak_bytes') / GIB:.2f} "
            f"| {middle(own, 'first_step'):.1f} | {flops / seconds / peak:.0%} |",
            flush=True,
        )


def disagreements(runs, tolerances):
    ours = runs[GLMTUNE][0].steps
    for figure, tolerance in zip(("loss", "grad_norm"), tolerances, strict=True):
        largest = 0.0
        for contender, own in runs.items():
            pairs = [(a[figure], b[figure]) for run in own for a, b in zip(run.steps, ours, strict=True)]
            if not all(min(pair) > 0 for pair in pairs):
                yield f"{contender.name} has a {figure} of zero"
                continue
            differences = [abs(theirs / mine - 1) for theirs, mine in pairs]
            largest = max(largest, *differences)
            if not all(difference <= tolerance for difference in differences):
                yield f"the {figure} of {contender.name} differs from glmtune's by {max(differences):.1e}"
        print(f"The largest relative difference in {figure} is {largest:.1e}.")


def misses(runs, job):
    if job.memory_error:
        error = max((run.predicted_bytes / run.peak_bytes - 1 for run in runs[GLMTUNE]), key=abs)
        print(f"The largest error in glmtune's predicted memory is {error:+.1%}.")
        if abs(error) > job.memory_error:
            yield f"the predicted memory is off by {error:+.1%}"
    for rival in job.rivals:
        wanted = job.times.get(rival, job.times_the_fastest)
        if (ratio := middle(runs[rival], "seconds") / middle(runs[GLMTUNE], "seconds")) < wanted:
            yield f"glmtune is {ratio:.2f} times as fast as {rival.name}, not {wanted}"
        is_supervised = "task" not in job.options  # Otherwise the reference's pass comes before the first step.
        if (
            is_supervised
            and rival.packages
            and middle(runs[rival], "first_step") <= middle(runs[GLMTUNE], "first_step")
        ):
            yield f"{rival.name} starts its first step sooner"


def mistimed(runs, plans, device):
    estimated, measured = median(plan["estimated_seconds"] for plan in plans), middle(runs, "seconds")
    error = estimated / measured - 1
    print(f"`plan` gives {estimated:.1f} s for glmtune's {measured:.1f} s: {error:+.0%}. {plans[-1]['time_basis']}")
    if device == "cpu" and abs(error) > TIME_ERROR:
        yield f"the time that `plan` gives is off by {error:+.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)} (default: those for a CPU)")
    parser.add_argument("--gpu", action="store_true", help="the jobs for a GPU, which download nothing")
    parser.add_argument("--alpaca", type=Path, help="LLaMA-Factory's alpaca_en_demo.json, for `chat` and `moe*`")
    parser.add_argument("--spider", type=Path, help="Spider as JSONL with context, question and answer, for `*sql`")
    parser.add_argument("--pairs", type=Path, help="LLaMA-Factory's dpo_en_demo.json, for `dpo-chat`")
    parser.add_argument("--labelled", type=Path, help="LLaMA-Factory's kto_en_demo.json, for `kto`")
    parser.add_argument("--alone", action="store_true", help="only glmtune, against its predicted memory and time")
    parser.add_argument("--rounds", type=int, default=3)
    chosen = parser.parse_args()
    names = chosen.jobs or [name for name in JOBS if (name in ON_A_CPU) != chosen.gpu]
    for name in names:
        if name not in JOBS:
            parser.error(f"there is no job {name}")
        if isinstance(source := JOBS[name].records, str) and not getattr(chosen, source):
            parser.error(f"`{name}` needs --{source}")
        if chosen.alone:
            JOBS[name].rivals = []
    WORK.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # As pip does for the peers.
    faults = [fault for name in names for fault in compare(name, JOBS[name], chosen, chosen.rounds)]
    sys.exit("\n".join(faults) or 0)
