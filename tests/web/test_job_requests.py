"""What a job may name, and how it is written out."""

import json
import subprocess

import pytest
import yaml

from glmtune.cli.parser import parse
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import COMMANDS, OUTPUT, TrainOptions, option
from glmtune.core.config.options.fields import Function, PathText
from glmtune.core.errors import InputError
from glmtune.web.forms import describe_form, names_path, takes_many
from glmtune.web.jobs.confinement import MODEL_OPTIONS, confine
from glmtune.web.jobs.request import JobRequest, NeedsConsent, powershell_line
from glmtune.web.refusals import refusals_in

JOB = {"model": "/models/anywhere", "data": ["data.csv"]}
PATH_OPTIONS = {
    (command, name)
    for command in ("train", "eval", "predict", "export", "compare")
    for name, field in COMMANDS[command].model_fields.items()
    if names_path(field) and name not in MODEL_OPTIONS
}


def check(workspace, command="train", run=None, **options):
    return JobRequest(command=command, run=run, options=options if run else JOB | options).checked(workspace)


def link(workspace, name, target):
    (workspace.root / name).parent.mkdir(exist_ok=True)
    (workspace.root / name).symlink_to(workspace.root.parent / target)


def write_run(workspace, **record):
    (folder := workspace.root / "run").mkdir()
    (folder / "metrics.jsonl").touch()
    (folder / "run.yaml").write_text(yaml.safe_dump({"format_version": 1, "output": "run"} | JOB | record))


@pytest.mark.parametrize(("command", "name"), sorted(PATH_OPTIONS))
def test_no_path_option_leaves_the_working_folder(workspace, monkeypatch, command, name):
    link(workspace, "linked", "outside")
    monkeypatch.setenv("HOME", str(outside := workspace.root.parent / "outside"))
    for folder in ("../outside", outside, "linked", "~", "uploads/../../outside"):
        value = f"{folder}/code.py" + ":f" * (name in ("converter", "metric"))
        options = {name: [value] if takes_many(COMMANDS[command].model_fields[name]) else value}
        with pytest.raises(InputError, match="outside the working folder"):
            JobRequest(command=command, options=options).checked(workspace)


@pytest.mark.parametrize(
    ("data", "linked"),
    [
        ("../out*/*.csv", None),
        ("**/../*/data.csv", None),
        ("*.csv", "a.csv"),
        ("**/*.csv", "deep/a.csv"),
        ("deep", "deep/a.csv"),
        ("corpus", "corpus.bin"),
        ("train.source", "train.target"),
        ("0.5 data.csv 0.5 ../outside/data.csv", None),
        ("hf:../outside", None),
        ("hf://datasets/deep/a@train", "deep/a"),
        ("dataset_info.json:far", None),
        ("dataset_info.json:far_hub", None),
        ("deep/dataset_info.json:any", "deep/dataset_info.json"),
    ],
)
def test_no_way_of_naming_data_leaves_the_working_folder(workspace, data, linked):
    entries = {"far": {"file_name": "../outside/data.csv"}, "far_hub": {"hf_hub_url": "../outside"}}
    (workspace.root / "dataset_info.json").write_text(json.dumps(entries))
    if linked:
        link(workspace, linked, "outside/data.csv")
    with pytest.raises(InputError, match=r"outside the working folder|not a data set on a hub|pattern with"):
        check(workspace, data=[data])


def test_what_is_inside_and_models_anywhere_are_allowed(workspace):
    link(workspace, "near.csv", "work/data.csv")
    data = ["near.csv", "*.csv", "uploads", ".", str(workspace.root / "data.csv"), "hf:owner/name@train"]
    assert check(workspace, data=data, adapter="../outside", output="runs/a", converter="own.py:f").data == data


@pytest.mark.parametrize("output", [".", ".git/hooks", "runs/.jobs", "deep"])
def test_an_output_is_not_hidden_and_holds_no_link_out(workspace, output):
    link(workspace, "deep/metrics.jsonl", "outside/data.csv")
    with pytest.raises(InputError, match=r"hidden|outside"):
        check(workspace, output=output)


@pytest.mark.parametrize("file", ["uploads/data.txt", "uploads/put.py", "disguised.py", "data.csv"])
def test_only_a_python_file_that_was_not_uploaded_is_run(workspace, file):
    link(workspace, "disguised.py", "work/uploads/data.txt")
    for command, options in (("train", {"converter": f"{file}:f"}), ("eval", {"metric": [f"{file}:f"]})):
        with pytest.raises(InputError, match=r"is an upload|not a Python file"):
            check(workspace, command, **options)


def test_a_reward_is_confined_as_code_as_a_schema_or_not_at_all(workspace):
    allowed = ["pattern=../a:b", "json=data.csv", "number", "own.py:f"]
    assert confine(TrainOptions, {"reward": allowed}, workspace) == ["own.py:f"]
    for reward in ("json=../outside/data.csv", "../outside/code.py:f", "uploads/data.txt:f"):
        with pytest.raises(InputError, match=r"outside the working folder|is an upload"):
            check(workspace, task="grpo", reward=[reward])


def test_a_runs_file_is_confined_and_its_code_needs_consent(workspace):
    write_run(workspace, data=["../outside/data.csv"], converter="own.py:f")
    for command in ("train", "eval"):
        with pytest.raises(InputError, match="outside the working folder"):
            check(workspace, command, "run")
    with pytest.raises(NeedsConsent, match=r"own\.py:f"):
        check(workspace, "train", "run", data=["data.csv"])
    agreed = JobRequest(command="train", run="run", options={"data": ["data.csv"]}, allows_code=True)
    assert agreed.checked(workspace).converter == "own.py:f"


def test_a_new_option_gets_a_field_and_is_confined_without_any_page_code(workspace):
    class Later(TrainOptions):
        notes: PathText | None = option(OUTPUT, None, "a file of notes")
        hook: Function | None = option(OUTPUT, None, "called at the end")
        loud: bool = option(OUTPUT, True, "say more")

    *_, loud = describe_form(Later)
    assert (loud["name"], loud["type"], loud["default"], loud["help"]) == ("loud", "switch", True, "say more")
    for values in ({"notes": "../outside/data.csv"}, {"hook": "uploads/data.txt:f"}):
        with pytest.raises(InputError, match=r"outside|upload"):
            confine(Later, values, workspace)


def test_the_command_the_yaml_and_the_job_are_the_same_whatever_the_text(workspace):
    texts = {"system": "--json $(touch x) `id` 'a' \"b\"\n下一行; #", "sheet": "007", "reasoning_column": ""}
    others = {"prompt_column": ["-a", "no", "b c"], "learning_rate": "1e-4", "shuffle": False, "memory_limit": "2GiB"}
    request = JobRequest(command="train", options=JOB | texts | others | {"dora": True})
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {request.command_line()}"], capture_output=True, text=True)
    _, *arguments, _ = printed.stdout.split("\0")
    assert arguments == request.arguments()
    (config := workspace.root / "job.yaml").write_text(request.yaml_text(), encoding="utf-8")
    from_flags = command_options(TrainOptions, None, parse(arguments).given)
    assert from_flags == command_options(TrainOptions, config, {}) == request.checked(workspace)


def test_powershell_gets_its_own_quoting():
    assert powershell_line(["glmtune", "--system", "it's ‘$x’", "1e-4"]) == "glmtune --system 'it''s ‘‘$x’’' '1e-4'"


@pytest.mark.parametrize("options", [{"system": "a\x1b[2J"}, {"split": ["1", "2"]}, {"dora": "no"}, {"system": True}])
def test_what_a_command_line_would_change_is_refused(workspace, options):
    with pytest.raises(InputError, match=f"^--{next(iter(options))} "):
        check(workspace, **options)


def test_each_mistake_is_traced_to_its_option(workspace):
    with pytest.raises(InputError) as refused:
        check(workspace, lora_rank="0", seed="x")
    assert [each["option"] for each in refusals_in(str(refused.value), {})] == ["lora_rank", "seed"]
    errors = {
        "data.csv:3: not JSON.\nPass --skip-bad-records.": "data",
        "--no-shuffle clashes.": "shuffle",
        "Oh.": None,
    }
    assert {error: refusals_in(error, JOB)[0]["option"] for error in errors} == errors
