"""Size and nesting limits of YAML and JSON settings files."""

from pathlib import Path

import pytest

from glmtune import InputError
from glmtune.core.config.engine_files import read_accelerate_file
from glmtune.core.config.resolve import read_config
from glmtune.core.storage.files import read_json_object
from glmtune.core.system.sizes import MIB

CASES = Path(__file__).parents[2] / "cases" / "files"


@pytest.mark.parametrize("read_file", [read_config, read_accelerate_file])
def test_yaml_aliases_count_at_their_expanded_size(read_file):
    with pytest.raises(InputError, match=r"aliases.yaml:3: is over the limit of 50,000 values"):
        read_file(CASES / "aliases.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)), "values"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 500}]", "4,194,304 characters"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)), "64 levels"),
        ("a: &a [*a]", "alias inside"),
        ("a: " + "1:" * 1000 + "1", "1,000 digits"),
        ("a: !!bool x", "c.yaml:1: not valid YAML"),
        ("a: !!timestamp x", "c.yaml:1: not valid YAML"),
        ("#" * 5 * MIB, "over the limit of 4 MiB"),
    ],
    ids=range(8),
)
def test_other_yaml_past_a_limit(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "c.yaml")


def test_ordinary_aliases_are_read(tmp_path):
    (tmp_path / "c.yaml").write_text("data: &d [a, b]\neval_data: *d\n")
    assert read_config(tmp_path / "c.yaml")[0] == {"data": ["a", "b"], "eval_data": ["a", "b"]}


@pytest.mark.parametrize(
    ("piece", "times", "message"),
    [("[", 100_000, "too deeply"), ("9", 5000, "digits"), ("[],", 1_100_000, "values"), (" ", 65 * MIB, "64 MiB")],
)
def test_json_settings_past_a_limit(tmp_path, piece, times, message):
    (tmp_path / "c.json").write_text('{"a": ' + piece * times)
    with pytest.raises(InputError, match=message):
        read_json_object(tmp_path / "c.json")
