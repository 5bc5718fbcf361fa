"""glmtune's GRPO, timed as TRL's is. Run as a script: JOB. It prints each step's figures."""

import json
import sys
import time
from pathlib import Path

import glmtune
from glmtune.rewards.batches import SampledBatches

job = Path(sys.argv[1])
options = json.loads((job / "options.json").read_text())
replies, steps, began = options["batch_size"] * options["group_size"], [], []
sample = SampledBatches.groups


def timed(*arguments):
    began.append(time.process_time())
    return sample(*arguments)


class Timing(glmtune.Callback):
    def on_step(self, state):
        row = state.metrics
        generated = round(row["reply_length"] * replies)
        steps.append({"seconds": row["seconds"], "cpu": time.process_time() - began[-1], "generated": generated})


SampledBatches.groups = timed
more = {
    "task": "grpo",
    "reward": f"{job / 'reward.py'}:scrambled",
    "shuffle": False,
    "device": "cpu",
    "dtype": "float32",
}
summary = glmtune.train(**options, **more, output=job / "run", overwrite=True, callbacks=[Timing()])
steps[-1] |= {name: summary[name] for name in ("peak_bytes", "predicted_peak_bytes")}
print("\n" + json.dumps(steps))
