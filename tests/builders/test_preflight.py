"""Mistakes that show without a model are refused before torch is imported."""

import json
import subprocess
import sys

import pytest

MISTAKES = {
    **{
        f"{command} --model model --data absent.jsonl": "absent.jsonl: no such file."
        for command in ("train --output run", "plan", "inspect", "eval", "predict --output a.csv", "prepare --output a")
    },
    "train --model model --data a.jsonl --eval-data absent.jsonl --output run": "absent.jsonl: no such file.",
    "train --model model --data empty --output run": "empty is a folder with no data files for 'train'.",
    "train --model ./absent --data a.jsonl --output run": "--model ./absent: no such folder.",
    "train --model model --tokenizer ./absent --data a.jsonl --output run": "--tokenizer ./absent: no such folder.",
    "train --model run/final --data a.jsonl --output run": "--model run/final is inside the run folder",
    "train --model model --data a.jsonl --output run --deepspeed absent.json": "absent.json",
    "train --model model --data a.jsonl --output run --accelerate-config absent.yaml": "absent.yaml",
    "train --model model --data a.jsonl --output run --nproc 2 --engine fsdp --quantize int8": "cannot be sharded",
    "train --model model --data a.jsonl --output run --converter absent.py:convert": "absent.py",
    "eval --model model --data a.jsonl --metric absent.py:score": "absent.py",
    "train --model model --data a.jsonl": "--output is missing.",
    "predict --model model --data a.jsonl": "--output is missing.",
    "eval --data a.jsonl": "--model is missing.",
    "chat --model a.jsonl": "--model a.jsonl is a file.",
    "chat --model empty": "empty has no config.json.",
    "chat --model adapter": "adapter holds an adapter, not a model.",
    "serve --model model --adapter absent": "--adapter absent: no such folder.",
    "export --model model --adapter empty --output new": "empty holds no adapter",
    "export --model model --output adapter": "--output adapter holds adapter_config.json, and no export.",
    "predict --model model --data a.jsonl --output a.doc": "--output a.doc does not name a format.",
    "prepare --model model --data a.jsonl --output empty": "--output empty is a folder.",
}
SCRIPT = """
import json, sys, glmtune
from glmtune.cli.main import main
statuses = [main([*line.split(), "--json"]) for line in sys.argv[1:]]
for call in (lambda: glmtune.evaluate(model="model", data="absent.jsonl"), lambda: glmtune.load(model="empty")):
    try:
        call()
    except glmtune.InputError:
        statuses.append(2)
print(json.dumps([statuses, sorted(sys.modules.keys() & {"torch", "transformers", "huggingface_hub"})]))
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preflight")
    for name in ("model/config.json", "adapter/adapter_config.json", "a.jsonl"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    (folder / "empty").mkdir()
    before = sorted(folder.rglob("*"))
    done = subprocess.run([sys.executable, "-c", SCRIPT, *MISTAKES], cwd=folder, capture_output=True, check=True)
    assert sorted(folder.rglob("*")) == before
    return list(map(json.loads, done.stdout.splitlines()))


def test_every_command_refuses_them_without_torch(refusals):
    *errors, (statuses, imported) = refusals
    for (line, expected), error in zip(MISTAKES.items(), errors, strict=True):
        assert expected in error["error"], line
    assert statuses == [2] * (len(MISTAKES) + 2)
    assert not imported
