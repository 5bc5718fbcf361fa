"""What a user runs: the command line in a new interpreter, with default options and nothing patched."""

import json
import os
import subprocess
import sys

import pytest
import yaml

import glmtune
from glmtune.core.system.cores import usable_cores

from support import runs, tiny


def test_the_default_run_keeps_to_its_memory_estimate_and_learns_what_the_simplest_plan_does(tmp_path):
    # With a real vocabulary, the tensors are a large enough part of the process for a wrong estimate to show.
    model = tiny.write_causal(tmp_path / "model", "llama", vocab_size=49152)
    rows = [row | {"response": " ".join([row["response"]] * 20)} for row in tiny.records(8)]
    job = {"model": model, "data": tiny.write_jsonl(tmp_path / "data.jsonl", rows)}
    run = tmp_path / "run"
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-m", "glmtune", "train", *runs.flags(job), "--output", run]

    done = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    summary = json.loads((run / "summary.json").read_text())
    plan = yaml.safe_load((run / "run.yaml").read_text())["plan"]
    assert 0.85 < summary["peak_bytes"] / summary["predicted_peak_bytes"] < 1.05
    assert (plan["reuses_memory"], plan["lanes"]) == (True, min(usable_cores(), 2))
    assert len(json.loads((run / "samples.json").read_text())["samples"]) == 3
    assert (run / "report.html").is_file()
    glmtune.train(**job, micro_batch_tokens=1, output=tmp_path / "simplest")
    for row, expected in zip(runs.logged(run), runs.logged(tmp_path / "simplest"), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
