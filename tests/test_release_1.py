"""Every function, option, flag and result key of release 1 still works. That release wrote `interface.json`."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

import glmtune
from glmtune.cli.compat.translate import translate
from glmtune.cli.parser import parse
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import COMMANDS
from glmtune.serving.server import Server

STORED = Path(__file__).parent / "stored" / "release-1"
INTERFACE = json.loads((STORED / "interface.json").read_text())


def keys_of(value, path=""):
    """Nested keys as dotted paths. A list stands for its items."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, inner in items for key in (path + name, *keys_of(inner, f"{path}{name}."))}


def test_the_functions_and_exceptions():
    assert set(INTERFACE["exports"]) <= set(glmtune.__all__)
    for name, parameters in INTERFACE["functions"].items():
        found = inspect.signature(getattr(glmtune, name)).parameters.values()
        # A new keyword with a default breaks no caller.
        found = [each for each in found if each.kind != each.KEYWORD_ONLY or each.default is each.empty]
        assert [str(each.replace(annotation=each.empty)) for each in found] == parameters
    for name in ("InputError", "RunError", "Stopped"):
        assert issubclass(getattr(glmtune, name), glmtune.GlmtuneError)


@pytest.mark.parametrize("command", INTERFACE["defaults"])
def test_each_option_is_an_argument_and_a_yaml_key_with_its_old_default(command, tmp_path):
    kind, defaults = COMMANDS[command], INTERFACE["defaults"][command]
    found = command_options(kind, None, dict.fromkeys(INTERFACE["required"][command], "x")).model_dump()
    # An evaluated adapter now keeps its best weights by default.
    assert {name for name in defaults if found[name] != defaults[name]} <= {"keep_best"}
    (config := tmp_path / "options.yaml").write_text(json.dumps(defaults))
    for options in (command_options(kind, config, {}), command_options(kind, None, defaults)):
        assert defaults.items() <= options.model_dump().items()


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_each_flag_sets_its_option_and_has_its_old_choices(command):
    for flag, choices in INTERFACE["flags"][command].items():
        name = flag.removeprefix("--").replace("-", "_")
        if choices is None:  # A switch.
            negated = name not in INTERFACE["defaults"][command] and name.startswith("no_")
            assert parse([command, flag]).given == {name[3:] if negated else name: not negated}
            continue
        assert parse([command, flag, "x"]).given[name] in ("x", ["x"])
        annotation = str(COMMANDS[command].model_fields[name].annotation)
        assert [choice for choice in choices if repr(choice) not in annotation] == []


@pytest.mark.parametrize("script", INTERFACE["script_flags"])
def test_each_flag_of_other_tools_scripts_is_still_translated(script):
    for flag, value in INTERFACE["script_flags"][script].items():
        assert translate([*script.split(), flag, value]).commands, flag


@pytest.mark.planned
@pytest.mark.parametrize("call", INTERFACE["calls"], ids=lambda call: call["function"])
def test_each_result_has_its_old_keys(call, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.setattr(Server, "serve_until_stopped", lambda _: None)
    assert set(call["keys"]) - keys_of(getattr(glmtune, call["function"])(**call["options"])) == set()
