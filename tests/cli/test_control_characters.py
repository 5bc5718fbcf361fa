"""Nothing in a file or its name acts on a terminal, or hides in a report."""

import json
import re

import pytest

import glmtune
from glmtune import InputError

from support import tiny

NASTY = "\x1b[2J\x07\x9b\u202e\u2066"
SHOWN = r"\x1b[2J\x07\x9b\u202e\u2066"
RAW = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@pytest.fixture
def nasty(tmp_path):
    records = [{"prompt": f"a{NASTY}", "response": f"b{NASTY}", NASTY: 1}] * 4 + [{"prompt": "a", "response": ""}]
    tiny.write_jsonl(path := tmp_path / f"d{NASTY}\nforged.jsonl", records)
    return path


@pytest.mark.parametrize("flags", [[], ["--json"], ["--debug", "--prompt-column", "x", "--response-column", "y"]])
def test_inspect_escapes_control_characters(llama, nasty, cli, flags):
    _, out, err = cli("inspect", "--model", llama, "--data", nasty, *flags)
    assert SHOWN in err and not RAW.search(out + err) and "\nforged" not in out + err
    if "--json" in flags:
        assert NASTY in "".join(span["text"] for span in json.loads(out)["rows"][0]["spans"])


def test_an_error_of_the_python_api_escapes_them(llama, tmp_path):
    with pytest.raises(InputError, match=re.escape(SHOWN)):
        glmtune.inspect(model=llama, data=tmp_path / NASTY)


def test_logs_reports_and_the_model_card_escape_them(llama, nasty, tmp_path, caplog):
    run, exported = tmp_path / f"run{NASTY}", tmp_path / f"model{NASTY}"
    with caplog.at_level("INFO", "glmtune"):
        glmtune.train(model=llama, data=nasty, output=run, max_steps=1, batch_size=2, system=NASTY)
        glmtune.export(model=llama, adapter=run / "final", output=exported)
    texts = [(run / name).read_text("utf-8") for name in ("data-report.txt", "report.html")]
    texts += [(exported / "README.md").read_text("utf-8"), "\n".join(caplog.messages)]
    assert all(SHOWN in text and not RAW.search(text) for text in texts)
    assert texts[0].count("\n") == 1
