"""A small file that stands for a huge one is refused, and no parser fails on mutated input."""

import gzip
import io
import tracemalloc
from pathlib import Path

import fuzz
import pyarrow.parquet
import pytest

from glmtune import InputError
from glmtune.cli.compat.translate import translate
from glmtune.core.config.engine_files import read_accelerate_file
from glmtune.core.config.resolve import read_config
from glmtune.core.storage.files import read_json_object
from glmtune.core.system.sizes import MIB
from glmtune.data.formats.records import MOST_CHARACTERS

from support.reading import Reader
from support.workbooks import SHEET, edited, with_cell

CASES = Path(__file__).parents[2] / "cases" / "files"


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("d.json.gz", "[", " ", "white space"),
        ("d.jsonl.gz", '{"prompt": "今天天气很好", "response": "b"}', "\r\n", "white space"),
        ("d.csv.gz", "prompt,response\n", ",\n", "white space and separators"),
        ("d.txt.gz", "", "\n", "white space"),
        ("d.jsonl.gz", '{"prompt": "', "a", "unpacks to more than the limit of 256 MiB plus"),
    ],
)
def test_four_gibibytes_with_no_record(read, name, start, filler, message):
    member = gzip.compress(filler.encode() * (4 * MIB // len(filler)))
    content = gzip.compress(start.encode()) + member * 1024
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(content, name, skip_bad_records=True)
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("size", "message"), [(MOST_CHARACTERS + 1, "a cell or a row is over the limit"), (72 * MIB, "unpacks to more")]
)
def test_a_huge_cell(read, size, message):
    text = f"<t>{'a' * size}</t>"
    for content in (with_cell(f'<c t="inlineStr"><is>{text}</is></c>'), with_cell("", f"<si>{text}</si>")):
        with pytest.raises(InputError, match=message):
            read(content, "d.xlsx")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<worksheet", '<!DOCTYPE a [<!ENTITY b "c">]><worksheet', "document type"),
        ("<sheetData>", "<a>" * 100, "nested too deeply"),
        ("<sheetData>", '<a b="' + "c" * 5 * MIB, "does not end"),
        ("</row>", "<c/>" * 20_000 + "</row>", "over 16,384 cells"),
    ],
    ids=range(4),
)
def test_xml_that_no_spreadsheet_writes(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(edited(with_cell(""), SHEET, old, new), "d.xlsx")


def test_a_huge_parquet_value(read):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 80 * MIB]}), file, compression="zstd")
    with pytest.raises(InputError, match="unpacks to more than the limit of 64 MiB plus"):
        read(file.getvalue(), "d.parquet")


@pytest.mark.parametrize("read_file", [read_config, read_accelerate_file])
def test_aliases_count_as_what_they_name(read_file):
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


def test_a_name_that_is_too_long_for_a_file(read):
    name = "x" * 300
    assert translate(["train", "--dataset_path", name, "--chatglm_path", "m", "--output_dir", "o"])
    with pytest.raises(InputError, match="xxx"):
        read.path(name)


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_mutated_input_gives_a_result_or_a_refusal(target, tmp_path):
    assert sum(fuzz.run_once(target, seed, tmp_path) for seed in range(30))
