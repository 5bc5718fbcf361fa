"""Folders of .source and .target files."""

import pytest

import glmtune


@pytest.fixture
def write(tmp_path):
    def split(name, source, target):
        (tmp_path / f"{name}.source").write_bytes(source.encode())
        (tmp_path / f"{name}.target").write_bytes(target.encode())

    return split


def test_lines_are_paired_and_stripped(llama, write, tmp_path):
    write("train", "\ufeff a \r\n\r\nb\u2028c\r\nd\r\n\r\n\r\n", "one\n\ntwo\n\n")
    result = glmtune.inspect(model=llama, data=tmp_path, template="plain")
    assert [[span["text"] for span in row["spans"]] for row in result["rows"]] == [
        ["User:\na\n\nAssistant:\n", "one<|im_end|>"],
        ["User:\nb\u2028c\n\nAssistant:\n", "two<|im_end|>"],
    ]
    assert result["rows"][1]["record"].endswith("train.source:3")
    assert result["skipped"] == 2


def test_unequal_counts_are_both_given(llama, write, tmp_path):
    write("train", "a\nb\nc\n", "a\nb\n")
    with pytest.raises(glmtune.InputError, match=r"train\.source has 3 lines, and .*train\.target has 2"):
        glmtune.inspect(model=llama, data=tmp_path)
    (tmp_path / "train.target").unlink()
    with pytest.raises(glmtune.InputError, match=r"train\.target: no such file"):
        glmtune.inspect(model=llama, data=tmp_path)


def test_each_command_takes_its_split(llama, write, tmp_path):
    job = {"model": llama, "data": tmp_path}
    write("train", "a\n", "cat\n")
    assert glmtune.train(**job, sample_replies=0, output=tmp_path / "none")["eval_loss"] is None
    write("val", "a\nb\n", "dog\ncat\n")
    summary = glmtune.train(**job, sample_replies=0, output=tmp_path / "run")
    assert glmtune.evaluate(**job, adapter=tmp_path / "run" / "final")["loss"] == pytest.approx(summary["eval_loss"])
    write("test", "a\nb\nc\n", "a\nb\nc\n")
    assert [glmtune.evaluate(model=llama, data=path)["examples"] for path in (tmp_path, tmp_path / "val.source")] == [
        3,
        2,
    ]
