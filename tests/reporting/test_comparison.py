"""`compare` sets runs of any age and state side by side, in the terminal and on one page."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import glmtune
from glmtune.training.checkpoint.run_folder import RunFolder

from support import tiny

RELEASE_1 = Path(__file__).parents[1] / "stored" / "release-1"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, rows, finished=True, **options):
    """A run like release 1's, with other options and metrics."""
    (folder := Path(name)).mkdir(parents=True)
    record = yaml.safe_load((RELEASE_1 / "lora/run.yaml").read_text()) | options
    (folder / "run.yaml").write_text(yaml.safe_dump(record))
    tiny.write_jsonl(folder / "metrics.jsonl", rows)
    if finished:
        shutil.copy(RELEASE_1 / "lora/summary.json", folder)
    return folder


def test_a_new_run_beside_one_of_release_1(cli, llama, data):
    job = {"model": llama, "data": data, "eval_data": data, "batch_size": 2, "max_steps": 3, "sample_replies": 0}
    summary = glmtune.train(**job, lora_rank=2, eval_steps=1, output="new")
    result = cli("compare", "new/final", RELEASE_1 / "ptuning", "--json").json
    assert result == glmtune.compare("new", RELEASE_1 / "ptuning") == glmtune.compare(["new", RELEASE_1 / "ptuning"])
    new, old = result["runs"]
    assert (new["options"]["method"], old["options"]["method"]) == ("lora", "ptuning")
    assert not new["options"].keys() & {"seed", "output", "lora_rank", "prefix_length", "hub", "thinking", "beta"}
    for name in ("loss", "eval_loss", "best_eval_loss", "best_step", "tokens", "peak_bytes"):
        assert new["results"][name] == summary[name]
    assert old["results"]["loss"] == json.loads((RELEASE_1 / "ptuning/summary.json").read_text())["loss"]
    assert old["results"]["eval_loss"] is None


def test_unfinished_and_running_runs_with_metrics_of_their_own(cli):
    steps = [{"step": step, "loss": 1 / step, "tokens": 10, "seconds": 2.0} for step in (1, 2)]
    write_run("a", [row | {"reward": row["step"] / 4} for row in steps], lora_rank=4)
    torn = write_run("b", [*steps, {"step": 2, "eval_margin": 3}, {"step": 3, "loss": None}], False, total_steps=9)
    with (torn / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    with RunFolder(write_run("c", [], finished=False)).locked():
        result = glmtune.compare(runs=["a", "b", "c"], output="pages/all.html")
    a, b, c = result["runs"]
    assert [run["state"] for run in (a, b, c)] == ["finished", "unfinished", "running"]
    assert (a["results"]["reward"], b["results"]["reward"], b["results"]["eval_margin"]) == (0.5, None, 3)
    assert (b["steps"], b["total_steps"], b["results"]["tokens"], b["results"]["tokens_per_second"]) == (3, 9, 20, 5)
    assert result["notes"] == ["The last loss of b is not finite."]
    charts = re.findall(r'(?s)aria-label="(\w+)">(.*?)</svg>', Path("pages/all.html").read_text())
    drawn = {title: re.findall(r'polyline class="run(\d)', svg) for title, svg in charts}
    assert drawn == {"loss": ["0", "1"], "reward": ["0"], "eval_margin": ["1"]}
    lines = [line.split() for line in cli("compare", "a", "b", "c").out.splitlines()]
    assert ["reward", "0.5000", "-", "-"] in lines
    assert ["state", "finished", "unfinished", "unfinished"] in lines


def test_losses_of_other_tokens_get_a_note():
    for name, eval_set in zip("abc", (1, 1, 2), strict=True):
        write_run(name, [{"step": 1, "eval_loss": 1.0, "eval_set": eval_set}])
    write_run("d", [{"step": 1, "eval_loss": 1.0}], max_length=9, fingerprints={"data": "other"})
    assert glmtune.compare("a", "b")["notes"] == []
    assert "eval_set" not in glmtune.compare("a", "b")["runs"][0]["results"]
    assert "different tokens" in glmtune.compare("a", "c")["notes"][0]
    assert re.search("same --data.*different tokens", " ".join(glmtune.compare("a", "d")["notes"]))


def test_users_text_stays_text(cli):
    write_run("x/run", [{"step": 1, "<i>": 1.0}], system="<script>[bold]\x1b[2J")
    write_run("y/run", [{"step": 1, "loss": 1e308}])
    out = cli("compare", "?/run", "--output", "x/page.html").out
    assert "<script>[bold]\\x1b[2J" in out
    assert out.split()[:2] == [str(Path("x/run")), str(Path("y/run"))]
    page = Path("x/page.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<i>|\x1b|https?:|src=", page)


def test_runs_are_named_by_files_too(cli):
    write_run("a", []), write_run("b", [])
    Path("train.yaml").write_text("data: d\noutput: a\n")
    Path("compare.yaml").write_text("runs: [a, b]\noutput: c.html\n")
    Path("factory.yaml").write_text("model_name_or_path: m\noutput_dir: b\n")
    for arguments in (
        ["train.yaml", "factory.yaml", "b/run.yaml", "a"],
        ["compare.yaml"],
        ["a", "c.html", "--runs", "b"],
    ):
        assert [run["name"] for run in cli("compare", *arguments, "--json").json["runs"]] == ["a", "b"]
    assert glmtune.compare(config="compare.yaml")["output"] == "c.html"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "compare runs/a runs/b"),
        ("runs/frist runs", r"(?s)Did you mean runs.first.*give runs.\*"),
        ("runs/first --output runs/first/run.yaml", "not the name of a page"),
        ("runs/first --output mine.html", "--overwrite"),
    ],
)
def test_refusals(cli, arguments, message):
    write_run("runs/first", [])
    Path("mine.html").write_text("mine")
    outcome = cli("compare", *arguments.split())
    assert (outcome.status, Path("mine.html").read_text()) == (2, "mine")
    assert re.search(message, outcome.err)


def test_it_needs_no_torch():
    code = "import glmtune, sys; glmtune.compare(sys.argv[1], output='c.html'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, RELEASE_1 / "lora"]).returncode == 0
