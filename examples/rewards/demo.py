"""Teach a small model with GRPO to answer with just the right city, and give its held-out reward before and after."""

import logging
import sys
from pathlib import Path

import glmtune

HERE = Path(__file__).parent


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("glmtune").setLevel(logging.INFO)
    glmtune.train(HERE / "train.yaml", overwrite=True)
    after = glmtune.evaluate(HERE / "train.yaml", data=HERE / "heldout.jsonl", compare_base=True, batch_size=48)
    for when, result in (("before", after["base"]), ("after", after)):
        print(f"Held-out reward {when}: {result['reward']:.3f} (exact match {result['rewards/exact_match']:.1%})")
    print("\nSee the run: out/rewards/report.html")


if __name__ == "__main__":
    try:
        main()
    except glmtune.GlmtuneError as error:
        sys.exit(f"Error: {error}")
