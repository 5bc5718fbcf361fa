"""A GRPO step with groups of 8, SmolLM2 and LoRA, beside TRL's without vLLM. Exits 1 if the target is missed.

Both get the same prompts and token limit. The reward is a hash of the reply, so that no group has equal rewards and
glmtune can skip none.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from contenders import TRL_ONE_BY_ONE, interpreter
from harness import HERE, MIB, PUBLISHED, WORK, measure

TARGET, GROUP_SIZE = 3, 8
REWARD = """
def scrambled(completion_ids, **columns):
    return [float(hash((place, *ids)) % 1000) for place, ids in enumerate(completion_ids)]
"""


def prompts(spider, count):
    """Evenly spaced, so that a step's prompts have different schemas."""
    file = spider or HERE.parent / "examples" / "text_to_sql" / "train.jsonl"
    rows = list(map(json.loads, file.read_text(encoding="utf-8").splitlines()))
    chosen = [rows[number * len(rows) // count] for number in range(count)]
    texts = [f"{row['context']}\n{row['question']}" if spider else row["prompt"] for row in chosen]
    return [{"prompt": [{"role": "user", "content": f"{text}\nAnswer with one SQL query."}]} for text in texts]


def prepared(arguments):
    job = WORK / "grpo"
    job.mkdir(parents=True, exist_ok=True)
    rows = prompts(arguments.spider, arguments.prompts * arguments.steps)
    (job / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (job / "reward.py").write_text(REWARD)
    options = {"model": PUBLISHED["smollm"], "data": str(job / "prompts.jsonl"), "learning_rate": 1e-5}
    sizes = {"batch_size": arguments.prompts, "group_size": GROUP_SIZE, "max_steps": arguments.steps}
    (job / "options.json").write_text(json.dumps(options | sizes | {"max_new_tokens": arguments.tokens}))
    return job


def run(name, *command):
    output = measure(command, os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, "grpo.log")[0]
    steps = json.loads(output.splitlines()[-1])
    means = {key: sum(step[key] for step in steps) / len(steps) for key in ("seconds", "cpu", "generated")}
    print(f"| {name} | {means['seconds']:.1f} | {means['cpu']:.1f} | {means['generated']:.0f} |", flush=True)
    return steps[-1] | means


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spider", type=Path, help="Spider as JSONL (default: the demo's shorter SQL prompts)")
    parser.add_argument("--prompts", type=int, default=4, help="prompts in a step")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="the limit of a reply")
    parser.add_argument("--trl-batches", type=int, nargs="*", default=[2, 8], help="TRL's micro-batches to try")
    arguments = parser.parse_args()
    job, rivals = prepared(arguments), HERE / "rivals"
    print("| Tool | Seconds a step | CPU seconds a step | Tokens generated a step |\n|---|---|---|---|")
    own = run("glmtune", sys.executable, rivals / "grpo_with_glmtune.py", job)
    python = interpreter(TRL_ONE_BY_ONE.packages)
    peers = [
        run(f"TRL, micro-batches of {size}", python, rivals / "grpo_with_trl.py", job, size)
        for size in arguments.trl_batches
    ]
    print(
        f"\nglmtune's peak: {own['peak_bytes'] / MIB:.0f} MiB, predicted {own['predicted_peak_bytes'] / MIB:.0f} MiB."
    )
    if peers:
        speed, cpu = (min(peer[key] for peer in peers) / own[key] for key in ("seconds", "cpu"))
        print(f"{speed:.2f} times as fast as TRL's fastest setting ({cpu:.2f} in CPU seconds). Target: {TARGET}.")
        sys.exit(speed < TARGET)


if __name__ == "__main__":
    main()
