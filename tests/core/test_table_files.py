"""Tables, such as predictions, are written in the format of their extension."""

import csv
import gzip
import json

import openpyxl
import pyarrow.parquet
import pytest
from openpyxl.utils.escape import unescape

import glmtune
from glmtune.core.storage.table_files import TableFile
from glmtune.core.system import extras
from glmtune.methods.tuned import TunedModel

from support import tiny

TEXTS = ["你好，世界 🙂", '"a",b\tc\r\nd', " 007 ", "-5", "#N/A", "\x00\x1b[0m\uffff", "_x0041_ _x0042\x01"]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", " =A1", "＝A1"]


def read_delimited(path, dialect):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, dialect=dialect))


def read_workbook(path):
    cells = list(openpyxl.load_workbook(path).active.iter_rows())
    assert {cell.data_type for row in cells for cell in row if cell.value is not None} <= {"s", "inlineStr"}
    names, *rows = ([unescape(cell.value or "") for cell in row] for row in cells)
    return [dict(zip(names, row, strict=True)) for row in rows]


READERS = {
    ".jsonl": tiny.read_jsonl,
    ".txt": tiny.read_jsonl,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".json.gz": lambda path: json.loads(gzip.decompress(path.read_bytes())),
    ".CSV": lambda path: read_delimited(path, "excel"),
    ".tsv": lambda path: read_delimited(path, "excel-tab"),
    ".xlsx": read_workbook,
    ".parquet": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
}


@pytest.mark.parametrize("suffix", READERS)
def test_a_table_has_the_format_of_its_extension_and_text_stays_text(suffix, tmp_path, caplog):
    path, guard = tmp_path / f"table{suffix}", "'" * (suffix in (".CSV", ".tsv"))
    rows = [{"text": text, "formula": formula} for text, formula in zip(TEXTS, FORMULAS, strict=True)]
    TableFile(path, "--output").write(rows)
    assert READERS[suffix](path) == [row | {"formula": guard + row["formula"]} for row in rows]
    assert bool(caplog.text) == ("formula in row 2" in caplog.text) == bool(guard)


@pytest.mark.parametrize("text", ["字" * 70_000, "🙂" * 20_000, "a\x01" * 20_000], ids=["wide", "emoji", "escaped"])
def test_an_over_long_cell_goes_on_in_the_next_column(text, tmp_path, caplog):
    TableFile(tmp_path / "t.xlsx", "--output").write([{"reply": text}, {"reply": "short"}])
    long, short = read_workbook(tmp_path / "t.xlsx")
    assert ("".join(long.values()), "".join(short.values())) == (text, "short")
    assert all(len(piece.encode("utf-16-le")) <= 2 * 32_767 for piece in long.values())
    assert "goes on in reply (2)" in caplog.text


def test_predictions_follow_their_extension(llama, data, tmp_path, caplog):
    for name in ("p.xls", "p.xlsx"):
        glmtune.evaluate(model=llama, data=data, max_new_tokens=2, predictions=tmp_path / name)
    assert read_workbook(tmp_path / "p.xlsx") == tiny.read_jsonl(tmp_path / "p.xls")
    assert "will hold JSON Lines, not .xls." in caplog.text


def test_a_missing_extra_is_refused_before_the_model_loads(llama, data, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: name != "pyarrow")
    monkeypatch.setattr(TunedModel, "load", None)
    with pytest.raises(glmtune.InputError, match=r"\[parquet\]"):
        glmtune.evaluate(model=llama, data=data, predictions=tmp_path / "p.parquet")
