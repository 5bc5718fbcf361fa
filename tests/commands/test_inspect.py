"""The statistics of `glmtune inspect`."""

import pytest

import glmtune

from support import tiny


def test_inspect_tells_lengths_duplicates_and_overlap(llama, tmp_path):
    rows = [{"prompt": f"q{n}", "response": "cat" + " cat" * n} for n in (0, 1, 1, 1, 2, 50)]
    other = [rows[0], {"prompt": "q2", "response": "dog"}, {"prompt": "new", "response": "cat"}]
    data, held = tiny.write_jsonl(tmp_path / "a.jsonl", rows), tiny.write_jsonl(tmp_path / "b.jsonl", other)
    lengths = [len(row["input_ids"]) for row in glmtune.inspect(model=llama, data=data, limit=6)["rows"]]
    result = glmtune.inspect(model=llama, data=data, eval_data=held, max_length=30)
    assert [result[f"length_{name}"] for name in ("min", "median", "max")] == [lengths[0], lengths[2], lengths[5]]
    assert [result[key] for key in ("truncated_share", "duplicates", "overlap", "prompt_overlap")] == [1 / 6, 2, 1, 2]
    assert (result["records"]["duplicates"], result["records"]["truncated"]) == (
        [f"{data}:3", f"{data}:4"],
        [f"{data}:6"],
    )
    width, counts = result["length_histogram"].values()
    assert counts == [sum((length - 1) // width == bar for length in lengths) for bar in range(len(counts))]
    assert sum(counts) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_weights": "1,2"}, "2 weights for 1 --data"),
        ({"split": "9,1"}, "--split is for --task pretrain"),
        ({"task": "pretrain", "split": "none"}, "up to three shares"),
        ({"task": "pretrain", "consumed_samples": 8}, "needs --max-steps"),
        ({"task": "infill"}, "is for GLM-10B"),
        ({"encoding": "rot13"}, "a text encoding"),
    ],
)
def test_options_that_do_not_go_together(llama, data, options, message):
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.inspect(model=llama, data=data, **options)
