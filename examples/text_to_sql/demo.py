"""Teach a small model text-to-SQL, and score it on held-out questions with and without what it learnt.

An argument names another model than the one in train.yaml.
"""

import json
import logging
import sys
from pathlib import Path

import yaml

import glmtune

HERE = Path(__file__).parent


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("glmtune").setLevel(logging.INFO)
    config = yaml.safe_load((HERE / "train.yaml").read_text(encoding="utf-8"))
    output = Path(config["output"])
    heldout, predictions = HERE / "heldout.jsonl", output / "predictions.jsonl"

    glmtune.train(HERE / "train.yaml", model=sys.argv[1] if sys.argv[1:] else config["model"], overwrite=True)
    after = glmtune.evaluate(
        adapter=output / "final",
        compare_base=True,
        data=heldout,
        max_new_tokens=32,
        batch_size=32,
        predictions=predictions,
    )

    record, replies = (json.loads(path.read_text(encoding="utf-8").split("\n")[0]) for path in (heldout, predictions))
    print(f"\n{record['prompt']}\n  before: {replies['base_prediction']!r}\n  after:  {replies['prediction']!r}\n")
    print(f"Held-out exact match before: {after['base']['metrics']['exact_match']:.1%}")
    print(f"Held-out exact match after: {after['metrics']['exact_match']:.1%}")
    print(f"\nSee the run: {output / 'report.html'}")
    print(f"Try it: .venv/bin/glmtune chat {output / 'run.yaml'}")


if __name__ == "__main__":
    try:
        main()
    except glmtune.GlmtuneError as error:
        sys.exit(f"Error: {error}")
