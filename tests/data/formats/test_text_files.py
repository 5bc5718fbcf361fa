"""Detecting and overriding text encodings."""

import re
import sys
from pathlib import Path

import pytest

from glmtune.core.config.resolve import read_config

from support.data.reading import EXPECTED, HEADER, ROWS, Reader, table

CASES = Path(__file__).parents[2] / "cases" / "files"


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Où est la façade? C’est très près, à côté du café", "cp1252"),
        ("Года Томезу", "cp1251"),
        ("今日はいい天気ですね", "shift_jis"),
        ("今天天氣很好，我們出去走走", "big5"),
        ("오늘은 날씨가 좋아서 밖으로 산책을 나갑니다", "euc_kr"),
    ],
)
def test_another_encoding_is_read_and_announced(read, text, encoding):
    content = table([HEADER, [text, "b"]]).encode(encoding)
    assert read(content, "d.csv") == [[f"u:{text}", "a*b"]]
    assert re.search(r"d.csv is read as CP\d+. If that is wrong, pass --encoding", read.notes)


def test_the_encoding_option_beats_a_guess_but_not_a_bom(read):
    assert read(table([HEADER, ["38 ℃", "b"]]).encode("gbk"), "d.csv", encoding="gbk") == [["u:38 ℃", "a*b"]]
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert read(table().encode(encoding), "d.csv", encoding="gbk") == EXPECTED


@pytest.mark.parametrize("text", ["好", "今天天氣很好，我們出去走走。", "Zoë 😀"])
def test_gb18030_is_detected_in_little_or_unusual_text(read, text):
    assert read(table([HEADER, [text, "b"]]).encode("gb18030"), "d.csv") == [[f"u:{text}", "a*b"]]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("start", ["", "a"])
def test_the_sample_may_end_within_a_character(read, encoding, start):
    text = start + "今天天气很好，我们一起出去走走。" * 99
    assert read(table([["问题", "答案"], [text, "b"]]).encode(encoding), "d.csv") == [[f"u:{text}", "a*b"]]


def test_utf8_does_not_pay_for_chardets_tables(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert read(table(), "d.csv") == EXPECTED


def test_windows_own_japanese_characters_are_read(read):
    assert read.path(CASES / "sjis_circ.csv")[2] == ["u:①は？", "a*㈱です"]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_text_that_is_ascii_for_megabytes(read, encoding):
    assert read(table([HEADER, *[["a" * 100_000, "b"]] * 25, *ROWS]).encode(encoding), "d.csv")[25:] == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_bad_byte_spoils_only_its_record(read, encoding):
    content = table().encode(encoding) + b"a\xff,b\n" + table(ROWS).encode(encoding)
    assert read(content, "d.csv", skip_bad_records=True) == EXPECTED * 2
    assert "d.csv:6: prompt has the byte 0xff" in read.report.bad[0]


@pytest.mark.parametrize("text", ['<meta charset="gb2312">é', "+AGE- ~{<:Ky~}", "\x1b$B é", "a\0b"])
def test_charset_declarations_in_the_text_are_ignored(read, text):
    assert read(table([HEADER, [text, "b"]]), "d.csv") == [[f"u:{text}", "a*b"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_options_are_read_as_notepad_saves_them(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("model: m\r\nsystem: 你是一个乐于助人的助手\r\n".encode(encoding))
    assert read_config(tmp_path / "c.yaml")[0] == {"model": "m", "system": "你是一个乐于助人的助手"}


def test_gbk_lines_in_a_utf8_file_spoil_only_themselves(read):
    content = table([HEADER, ["今天天气很好", "b"]]).encode() + table([["我们一起出去走走看看吧", "c"]] * 3).encode(
        "gbk"
    )
    assert read(content, "d.csv", skip_bad_records=True) == [["u:今天天气很好", "a*b"]]
    assert "d.csv:3: prompt has the byte 0xce" in read.report.bad[0]
