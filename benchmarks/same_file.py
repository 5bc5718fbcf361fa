"""Give one LLaMA-Factory YAML file to LLaMA-Factory and to glmtune, and compare every step.

Each reads and tokenizes the records itself. The file turns shuffling off and names a starting adapter, so that the two
do the same work. It fails if a loss, a gradient norm or a learning rate differs.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import yaml
from contenders import LLAMA_FACTORY, interpreter
from harness import HERE, PUBLISHED, WORK, glmtune, measure

JOB = WORK / "same-file"
DATASETS = {"sft": "identity,alpaca_en_demo", "dpo": "dpo_en_demo"}
TOLERANCES = {"loss": 1e-3, "grad_norm": 1e-2, "learning_rate": 1e-6}


def write_job(arguments):
    shutil.rmtree(JOB, ignore_errors=True)
    JOB.mkdir(parents=True)
    start = {"model": arguments.model, "data": str(arguments.data / "identity.json"), "device": "cpu", "max_steps": 1}
    (JOB / "options.json").write_text(json.dumps(start))
    measure([sys.executable, HERE / "workload.py", JOB, "--for-peers"])
    keys = {
        "model_name_or_path": str(JOB / "model"),
        "adapter_name_or_path": str(JOB / "start"),
        "stage": arguments.stage,
        "do_train": True,
        "finetuning_type": "lora",
        "dataset": DATASETS[arguments.stage],
        "dataset_dir": str(arguments.data.resolve()),
        "template": "smollm2",
        "max_samples": arguments.records,
        "disable_shuffling": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "learning_rate": 5e-4 if arguments.stage == "sft" else 2e-5,
        "num_train_epochs": 2,
        "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.1,
        "weight_decay": 0.01,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_gradient_checkpointing": True,
        "report_to": "none",
    }
    (JOB / "job.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return [JOB / "job.yaml", *arguments.overrides]


def their_steps(job):
    command = [interpreter(LLAMA_FACTORY.packages), HERE / "rivals" / "llamafactory_file.py", *job]
    private = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_CACHE": str(JOB / "cache")}
    measure([*command, f"output_dir={JOB / 'theirs'}"], os.environ | private, "same-file.log")
    history = json.loads((JOB / "theirs" / "trainer_state.json").read_text())["log_history"]
    return [row for row in history if "loss" in row]


def our_steps(job):
    glmtune("train", *job, f"output_dir={JOB / 'ours'}", "--sample-replies", "0")
    rows = map(json.loads, (JOB / "ours" / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "loss" in row]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with LLaMA-Factory's demo data sets")
    parser.add_argument("--stage", choices=DATASETS, default="sft")
    parser.add_argument("--records", type=int, default=16, help="of each data set")
    parser.add_argument("--model", default=PUBLISHED["smollm"])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for both tools")
    job = write_job(parser.parse_args())
    theirs, ours = their_steps(job), our_steps(job)
    if len(theirs) != len(ours):
        sys.exit(f"LLaMA-Factory took {len(theirs)} steps, and glmtune {len(ours)}.")
    print("| Step | LLaMA-Factory's loss | glmtune's loss |\n|---|---|---|")
    for step, (their, our) in enumerate(zip(theirs, ours, strict=True), start=1):
        print(f"| {step} | {their['loss']:.6f} | {our['loss']:.6f} |")
    failed = False
    for name, tolerance in TOLERANCES.items():
        pairs = [(their[name], our[name]) for their, our in zip(theirs, ours, strict=True)]
        worst = max(abs(their - our) / (max(their, our) or 1) for their, our in pairs)
        print(f"{name}: the largest relative difference is {worst:.1e}, and {tolerance:.0e} is allowed.")
        failed |= not worst <= tolerance
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
