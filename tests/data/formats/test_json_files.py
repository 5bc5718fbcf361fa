"""JSON arrays and JSONL."""

import json

import pytest

from support.data.reading import Reader

ROWS = [{"prompt": "你好\u2028a", "response": "b\nc"}, {"prompt": "d", "response": "e"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\n\n" + "\r\n \r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n".join(LINES).encode("utf-8-sig"),
        "\n".join(LINES).encode("utf-16"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["jsonl", "crlf", "cr", "bom", "utf-16", "array", "indented array", "indented objects"],
)
def test_ways_of_saving_the_same_records(read, content):
    assert read(content) == [["u:你好\u2028a", "a*b\nc"], ["u:d", "a*e"]]


def test_records_in_an_array_know_their_lines(read):
    read(json.dumps(ROWS, indent=2))
    assert read.lines == ["2", "6"]
    read(json.dumps(ROWS))
    assert read.lines == ["1 (record 1)", "1 (record 2)"]


def test_numbers_stay_as_written(read):
    assert read('{"prompt": 1e5, "response": 1.50}') == [["u:1e5", "a*1.50"]]
