"""Decompression bombs and oversized records are refused in bounded memory."""

import gzip
import io
import tracemalloc

import pyarrow.parquet
import pytest

from glmtune import InputError
from glmtune.cli.compat.translate import translate
from glmtune.core.system.sizes import MIB
from glmtune.data.formats.records import MAX_CHARACTERS

from support.data.reading import Reader
from support.data.workbooks import SHEET, edited, with_cell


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
def test_a_gzip_bomb_is_refused_in_bounded_memory(read, name, start, filler, message):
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
    ("size", "message"), [(MAX_CHARACTERS + 1, "a cell or a row is over the limit"), (72 * MIB, "unpacks to more")]
)
def test_a_huge_cell_is_refused(read, size, message):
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
def test_malformed_sheet_xml_is_refused(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(edited(with_cell(""), SHEET, old, new), "d.xlsx")


def test_a_huge_parquet_value_is_refused(read):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 80 * MIB]}), file, compression="zstd")
    with pytest.raises(InputError, match="unpacks to more than the limit of 64 MiB plus"):
        read(file.getvalue(), "d.parquet")


def test_a_name_that_is_too_long_for_a_file(read):
    name = "x" * 300
    assert translate(["train", "--dataset_path", name, "--chatglm_path", "m", "--output_dir", "o"])
    with pytest.raises(InputError, match="xxx"):
        read.path(name)
