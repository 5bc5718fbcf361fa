"""How tokenizing and pre-training schedules scale. Exits 1 if a target is missed."""

import argparse
import os
import shutil
import sys

import numpy as np
from harness import GIB, WORK, glmtune, model, records

from glmtune.data.pretraining.indexed import Writer

MIB = 2**20
MODEL = "chatglm3"
LENGTH, BATCH, DOCUMENT = 2048, 1024, 20
SCHEDULES = {"43 billion tokens": 20_476, "a trillion tokens": -(-(10**12) // (LENGTH * BATCH))}


def tokenizing(count):
    print("| Records | First start, s | Peak MiB | Second start, s | Peak MiB |\n|---|---|---|---|---|")
    starts = []
    for size in (count // 10, count):
        command = ("inspect", "--model", model(MODEL), "--data", records(size, 20), "--limit", 1)
        first, second = glmtune(*command), glmtune(*command)
        figures = " | ".join(f"{run.seconds:.1f} | {run.peak_bytes / MIB:.0f}" for run in (first, second))
        print(f"| {size:,} | {figures} |", flush=True)
        yield first.result == second.result and first.result["examples"] == size
        starts.append((first, second))
    (small, small_again), (large, large_again) = starts
    # Less the smaller second start, which is nearly all imports and would flatter the ratio.
    ratio = (large.seconds - small_again.seconds) / max(small.seconds - small_again.seconds, 0.01)
    more = (large.peak_bytes - small.peak_bytes) / MIB
    print(f"Ten times the records took {ratio:.1f} times as long to tokenize, in {more:.0f} MiB more.\n")
    yield ratio <= 11 and more <= 200 and large_again.seconds <= 20


def schedules(count):
    prefix = _corpus(count)
    print("| Last step of | Seconds | Peak MiB | Samples correct |\n|---|---|---|---|")
    for name, steps in SCHEDULES.items():
        flags = f"--task pretrain --max-length {LENGTH} --batch-size {BATCH} --max-steps {steps} --step {steps}"
        run = glmtune("inspect", "--model", model(MODEL), "--data", prefix, *flags.split())
        correct = len(run.result["rows"]) == BATCH and all(map(_is_correct, run.result.pop("rows")))
        print(f"| {name} | {run.seconds:.1f} | {run.peak_bytes / MIB:.0f} | {correct} |", flush=True)
        yield correct and run.seconds < 20 and run.peak_bytes < GIB


def _documents(numbers):
    """Each token tells its place in its document, and two neighbours tell the document."""
    places, numbers = np.arange(DOCUMENT), np.asarray(numbers)[..., None]
    return 1000 * (places + 1) + np.where(places % 2, numbers % 1000, numbers // 1000 % 1000)


def _corpus(count):
    prefix = WORK / "corpus"
    with prefix.with_suffix(".bin").open("wb") as file:
        writer = Writer(file, 65024)
        for numbers in np.array_split(np.arange(count), 100):
            writer.add(_documents(numbers).ravel(), [DOCUMENT] * len(numbers))
    writer.write_index(prefix.with_suffix(".idx"))
    return prefix


def _is_correct(row):
    ids, targets = np.array(row["input_ids"]), np.array(row["target_ids"])
    places = ids // 1000 - 1
    whole = ids[(places == 0).argmax() :]
    whole = whole[: len(whole) // DOCUMENT * DOCUMENT].reshape(-1, DOCUMENT)
    return (
        len(ids) == LENGTH
        and (np.diff(places) % DOCUMENT == 1).all()
        and (whole == _documents(whole[:, 0] % 1000 * 1000 + whole[:, 1] % 1000)).all()
        and (targets[:-1] == np.where(places[:-1] == DOCUMENT - 1, -100, ids[1:])).all()
    )


if __name__ == "__main__":
    parts = {"tokenizing": tokenizing, "schedules": schedules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--count", type=int, default=1_000_000, help="records, and documents")
    arguments = parser.parse_args()
    os.environ["GLMTUNE_CACHE"] = str(cache := WORK / "cache")
    shutil.rmtree(cache, ignore_errors=True)
    WORK.mkdir(parents=True, exist_ok=True)
    met = [each for name, part in parts.items() if arguments.only in (None, name) for each in part(arguments.count)]
    print("Every target is met." if all(met) else "A target is missed.")
    sys.exit(not all(met))
