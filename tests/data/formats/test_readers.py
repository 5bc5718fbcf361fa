"""Every file format gives the same records, or an error that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune import InputError
from glmtune.data.formats import json_files, readers
from glmtune.data.formats.records import MAX_CHARACTERS, Record

from support import tiny
from support.data.reading import EXPECTED, HEADER, RECORDS, ROWS, Reader, table
from support.data.workbooks import workbook


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


SAVED = {
    "plain.csv": table(),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "gbk.csv": table().encode("gbk"),
    "old-mac.csv": table().replace("\n", "\r"),
    "semicolons.CSV": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "no-mark-le.csv": table().encode("utf-16-le"),
    "no-mark-be.csv": table().encode("utf-16-be"),
    "title.csv": table([["Export, March"], ["by", "me"], [], HEADER, *ROWS]),
    "two-headers.csv": table([["Input", "Output"], HEADER, *ROWS]),
    "blank-rows.csv": table([HEADER, [], ROWS[0], ["", ""], [" "], *ROWS[1:], ["", ""]]),
    "headers.csv": table([[" Prompt", "RESPONSE "], *ROWS]),
    "chinese.csv": table([["问题", "答案"], *ROWS]).encode("gb18030"),
    "pandas.csv": table([["", *HEADER, ""], *([at, *row, ""] for at, row in enumerate(ROWS))]),
    "joined.csv": table([HEADER, ROWS[0]]) + "\ufeff" + table([HEADER, *ROWS[1:]]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "padded.csv": table([HEADER, *([f" {cell} " for cell in row] for row in ROWS)]),
    "packed.csv.gz": gzip.compress(table().encode("gbk")),
    "packed.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "gbk.json": json.dumps(RECORDS, ensure_ascii=False).encode("gbk"),
    "records.txt": "\n".join(map(json.dumps, RECORDS)),
    "book.xlsx": workbook(data=[HEADER, *ROWS]),
    "notes.xlsx": workbook(notes=[["Read me"]], data=[["Title"], [], *([None, *row] for row in [HEADER, *ROWS])]),
    "table.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_ordinary_file_reads_as_a_clean_one(read, name):
    assert read(SAVED[name], name) == EXPECTED


cells = st.text('a你,;\t|"\n7', min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=60)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_any_cell_survives_any_separator(tmp_path_factory, rows, separator, in_gbk):
    content = table([HEADER, *rows], delimiter=separator).encode("gbk" if in_gbk else "utf-8")
    assert Reader(tmp_path_factory.getbasetemp())(content, "any.csv") == [[f"u:{p}", f"a*{r}"] for p, r in rows]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", 'prompt,response\na,"b\nb"\nc,d,e\n', "d.csv:4: has a cell to the right"),
        ("d.csv", "prompt,response\na,b\nc\n", "d.csv:3: has no 'response'"),
        ("d.csv", 'prompt,response\na,"b\nc,d\n', "d.csv:2: opens a quote"),
        ("d.csv", "Title\nfoo;bar\na;b\nc;d\n", "(?s)'foo', 'bar'.*--prompt-column"),
        ("d.csv", "prompt,response,response\na,b,c\n", r"(?s)'response \(column 2\)'.*--response-column"),
        ("d.csv", "prompt,chosen,rejected\na,b,c\n", "preference data"),
        ("d.csv", "prompt,response\n", "no records"),
        ("d.xlsx", workbook(a=[HEADER, *ROWS], b=[HEADER, *ROWS]), "(?s)several sheets: 'a', 'b'.*--sheet"),
        ("d.xlsx", workbook(a=[HEADER, ["a", "#N/A"]]), "d.xlsx:2: 'response' is the error #N/A"),
        ("d.xlsx", SAVED["book.xlsx"][:-40], "cut off"),
        ("d.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as xlsx"),
        ("d.parquet", SAVED["table.parquet"][:-9], "cut off"),
        ("d.csv.gz", SAVED["packed.csv.gz"][:-9], "cut off"),
        ("d.csv", table().encode("utf-16")[:-1], "cut off"),
        ("d.json", tiny.LFS_POINTER, "git lfs pull"),
        ("d.yaml", "model: a\n", "d.yaml:1: not valid JSON"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_options_settle_what_is_ambiguous(read):
    assert read(workbook(a=[HEADER, ["x", "y"]], b=[HEADER, *ROWS]), "d.xlsx", sheet="b") == EXPECTED
    assert read("prompt,response,response\na,b,c\n", "d.csv", response_column="response (column 3)") == [["u:a", "a*c"]]
    assert read("Title\nFoo;bar\na;b\n", "d.csv", prompt_column="foo", response_column="bar") == [["u:a", "a*b"]]


def test_cleaning_a_table_is_logged(read):
    content = table([["Title"], HEADER, [" cafe\u0301", "  if a:\n    b"], ["", "total"]])
    assert read(content, "d.csv") == [["u:café", "a*  if a:\n    b"]]
    assert all(words in read.notes for words in ("above the header", "Spaces around a cell", "Accents"))
    assert list(read.report.skipped) == ["an empty prompt"]
    assert read('prompt\tresponse\n"Hi," he said\tb\n', "d.tsv") == [['u:"Hi," he said', "a*b"]]


@pytest.mark.parametrize(
    ("unit", "expected"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\nc"])]
)
def test_plain_text(read, unit, expected):
    assert read("\r\na\r\nb\r\n\r\nc\r\n", "d.txt", text_unit=unit) == expected


def test_a_record_over_the_limit_is_refused(read):
    record = json.dumps({"prompt": "a" * MAX_CHARACTERS, "response": "b"})
    assert read(f"{record}\n{json.dumps(RECORDS[1])}", skip_bad_records=True) == EXPECTED[1:2]
    assert "d.json:1: is over the limit" in read.report.bad[0]
    for name, content in (("d.json", f"[{record}]"), ("d.csv", f"prompt,response\n{record},b")):
        with pytest.raises(InputError, match="over the limit of 16,777,216 characters"):
            read(content, name)


@pytest.mark.parametrize("block", [1, 7, 50])
def test_an_array_reads_the_same_through_a_small_window(read, block, monkeypatch):
    content = json.dumps([record | {"n": [1.25e10, None, True]} for record in RECORDS], indent=2)
    expected, lines = read(content), read.lines
    monkeypatch.setattr(json_files, "_BLOCK", block)
    assert (read(content), read.lines) == (expected, lines)
    broken = json.dumps(RECORDS)[:-3] + "x" * 40
    with pytest.raises(json.JSONDecodeError) as plain:
        json.loads(broken)
    with pytest.raises(InputError, match=f"column {plain.value.colno}"):
        read(broken)


def test_every_public_file_reads_with_no_flags(read, shared):
    listed = [line.split("|") for line in (shared / "data" / "README.md").read_text(encoding="utf-8").split("\n")]
    counts = {row[1].strip(): int(row[3]) for row in listed if len(row) > 3 and row[3].strip().isdigit()}
    del counts["dataset_info.json"]
    assert len(counts) == 21
    for name, count in counts.items():
        if name.startswith(("dpo", "kto")):
            with pytest.raises(InputError, match="preference data"):
                read.path(shared / "data" / name)
        else:
            assert len(read.path(shared / "data" / name)) == count, name


def test_excels_files_give_the_tokens_of_their_source(llama, shared):
    def tokens(name):
        rows = glmtune.inspect(model=llama, data=shared / "data" / name, limit=50, max_length=2048)["rows"]
        return [(row["input_ids"], row["target_ids"]) for row in rows]

    assert tokens("adgen_excel_bom.csv") == tokens("adgen_excel_gbk.csv") == tokens("adgen_dev.json")


@pytest.mark.parametrize("magic", [(), (b"DEMO",)])
def test_one_entry_adds_a_file_format(read, magic, tmp_path, monkeypatch):
    demo = readers.FileFormat(lambda reading: iter([Record(f"{reading.name}:1", RECORDS[0])]), (".demo",), magic)
    monkeypatch.setattr(readers, "FORMATS", [*readers.FORMATS, demo])
    assert read("DEMO", "d.demo") == read.path(tmp_path) == EXPECTED[:1]
