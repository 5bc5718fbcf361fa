"""The command line: help, errors, YAML files and terminal output."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

import glmtune
from glmtune.cli.main import main
from glmtune.core.config.options import COMMANDS, TrainOptions
from glmtune.core.config.resolve import resolve

from support import tiny

pytestmark = pytest.mark.planned


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--version"], *([name, "--help"] for name in COMMANDS)])
def test_help_answers_without_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "glmtune", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, "glmtune" in done.stdout) == (0, True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --lora-rnak 4", "Did you mean --lora-rank?"),
        ("train --learning_rat=1", "Did you mean --learning-rate?"),
        ("train --max-step 4", "Did you mean --max-steps?"),
        ("train --lr 1", "Did you mean --learning-rate?"),
        ("train --model m --output o", "--data is missing"),
        ("train --data d --model m", "--output is missing"),
        ("eval --data d", "--model is missing"),
        ("train --data d --batch-size 0", "--batch-size is '0': should be greater than 0"),
        ("train --data d --learning-rate nan", "--learning-rate is 'nan'"),
        ("train --data d --method lroa", "'lora', 'ptuning', 'freeze' or 'full'"),
        ("train --data d --epochs 1 --max-steps 2", "give one of them"),
        ("train --data d --system \udcc4", "--system is '\\udcc4'"),
        ("train --data " + "d" * 300, "too long"),
        ("train --data", "expected one argument"),
        ("train missing.yaml", "missing.yaml: no such file"),
        ("eval --data d --model ./no/such/folder", "no such folder"),
        ("eval --data trian.jsonl --model MODEL", "Did you mean train.jsonl?"),
        ("eval --data train.jsonl --model MODEL --template plian", "Did you mean plain?"),
        ("eval --data train.jsonl --model MODEL --device cuda", "no CUDA device"),
        ("train --data train.jsonl --model MODEL --output train.jsonl", "cannot be written"),
        ("train --data train.jsonl --model MODEL --output o --method freeze --freeze-layers 3", "leaves none"),
        ("chat --model MODEL --json", "--prompt is missing"),
    ],
)
def test_a_refusal_is_short_and_has_the_remedy(cli, llama, data, monkeypatch, arguments, message):
    monkeypatch.chdir(data.parent)
    outcome = cli(*arguments.replace("MODEL", str(llama)).split())
    assert outcome.status == 2
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    assert len(outcome.err.splitlines()) <= 5


def test_debug_shows_the_traceback_and_json_stays_json(cli):
    outcome = cli("train", "--debug", "--json")
    assert "Traceback" in outcome.err
    assert "--data is missing" in outcome.json["error"]


def test_flags_override_yaml_and_hyphens_are_underscores(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("data: a.json\nlearning-rate: 1e-4\nbatch_size: 2\nepochs: 3\nlora_targets: [q, v]\nseed: 5\n")
    options = resolve(TrainOptions, config, {"seed": "6", "max-steps": 7})
    assert (options.data, options.learning_rate, options.batch_size) == (["a.json"], 1e-4, 2)
    assert (options.seed, options.max_steps, options.epochs, options.lora_targets) == (6, 7, None, ["q", "v"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: a\nlora_rnak: 4", r"run.yaml:2: unknown key lora_rnak. Did you mean lora_rank\?"),
        ("data: a\nbatch_size: many", "run.yaml:2: batch_size is 'many'"),
        ("data: a\nbatch_size: yes", "run.yaml:2: batch_size is True"),
        ("max-steps: 1\nmax_steps: 2", "run.yaml:2: max_steps is already set"),
        ("data: [a\nseed: 1", "run.yaml:2: not valid YAML"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- a", "not a YAML file of options"),
    ],
)
def test_a_bad_config_names_its_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.train(tmp_path / "run.yaml")


def test_an_unknown_argument_of_the_api_gets_a_suggestion():
    with pytest.raises(glmtune.InputError, match="Did you mean max_steps"):
        glmtune.train(data="a", max_step=1)


def test_one_config_serves_every_command(cli, llama, data, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        f"model: {llama}\ndata: {data}\nmax_steps: 2\noutput: {tmp_path / 'run'}\nprefix_length: 3\njson: true\n"
    )
    trained = cli("train", config, "--batch_size", 2)
    assert trained.json["steps"] == 2
    assert "--prefix-length is for --method ptuning" in trained.err
    assert all(word in trained.err for word in ("step 2/2", "loss", "tokens/s", "memory", "left"))
    assert "\x1b" not in trained.err and "\r" not in trained.err
    evaluated = cli("eval", config)
    assert {"loss", "target_tokens", "examples", "metrics"} <= set(evaluated.json)
    assert "--adapter" in evaluated.err
    assert len(cli("inspect", config, "--limit", 2).json["rows"]) == 2


def test_inspect_marks_targets_and_escapes_control_characters(cli, llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "[bold]a[/x]\x1b[2J", "response": "cat"}])
    out = cli("inspect", "--model", llama, "--data", data).out
    assert "[bold]a[/x]\\x1b[2J" in out
    assert "⟦cat<|im_end|>⟧" in out


def test_a_terminal_gets_a_progress_bar(llama, data, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "glmtune", "train", "--model", llama, "--data", data, "--output", tmp_path]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # Linux signals the end of a terminal this way.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert all(word in shown.decode() for word in ("━", "6/6", "tokens/s", "GiB", "left"))


def test_what_a_users_subprocess_prints_stays_out_of_the_result(llama, data, tmp_path, capfd):
    converter = tmp_path / "noisy.py"
    converter.write_text("import os\n\ndef same(record):\n    os.system('echo noise')\n    return record\n")
    assert main(["inspect", f"--model={llama}", f"--data={data}", f"--converter={converter}:same", "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["examples"] == printed.err.count("noise") == 10
