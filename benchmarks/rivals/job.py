"""The prepared job that a rival is given, and the log that it keeps. Imports nothing of glmtune's."""

import json
import sys
import time
from pathlib import Path

import torch

FOLDER = Path(sys.argv[1])
OUTPUT = FOLDER / "output"
OPTIONS = json.loads((FOLDER / "options.json").read_text())
EXAMPLES = json.loads((FOLDER / "examples.json").read_text())


class Log:
    def __init__(self):
        OUTPUT.mkdir(exist_ok=True)
        self._first = None

    def begin_step(self):
        self._started = time.perf_counter()
        self._first = self._first or self._started

    def end_step(self, loss, grad_norm):
        row = {"loss": float(loss), "grad_norm": float(grad_norm), "seconds": time.perf_counter() - self._started}
        summary = {"train_seconds": time.perf_counter() - self._first, "peak_bytes": torch.cuda.max_memory_reserved()}
        with (OUTPUT / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        (OUTPUT / "summary.json").write_text(json.dumps(summary))
