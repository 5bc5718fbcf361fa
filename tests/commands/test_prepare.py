"""`glmtune prepare`."""

import pytest
import transformers

import glmtune
from glmtune.data.pretraining.indexed import IndexedDataset

from support import tiny


def test_prepare_writes_what_text_would_give(cli, llama, tmp_path):
    texts = ["the cat sat on the mat", "<|im_end|> 你好", " ", "one two three " * 9]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in texts])
    command = ("prepare", "--model", llama, "--data", data, "--output", tmp_path / "out" / "v1.5", "--json")
    result, indexed = cli(*command).json, IndexedDataset.open(str(tmp_path / "out" / "v1.5"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama, split_special_tokens=True)
    expected = [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts if text.strip()]
    assert [indexed.read(at).tolist() for at in range(3)] == expected
    assert result == {"documents": 3, "tokens": sum(map(len, expected)), "skipped": 1}
    assert (cli(*command).status, cli(*command, "--overwrite").status) == (2, 0)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["v1.5.bin", "v1.5.idx"]

    def samples(source):
        rows = glmtune.inspect(model=llama, data=source, task="pretrain", max_length=8, step=2)["rows"]
        return [(row["input_ids"], row["target_ids"]) for row in rows]

    assert samples(data) == samples(tmp_path / "out" / "v1.5") == samples(tmp_path / "out")
    with pytest.raises(glmtune.InputError, match="Use --task pretrain"):
        glmtune.inspect(model=llama, data=tmp_path / "out" / "v1.5.bin")
    with pytest.raises(glmtune.InputError, match="no reply to generate"):
        glmtune.evaluate(model=llama, data=data, generate=True)
