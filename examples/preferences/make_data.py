"""Write train.jsonl and heldout.jsonl from the text-to-SQL example: each right query against a near miss."""

import json
from pathlib import Path

QUERIES = Path(__file__).parents[1] / "text_to_sql"
# The first of these that a query has is replaced.
MISTAKES = [
    (" > ", " < "),
    (" < ", " > "),
    ("AVG(", "SUM("),
    ("SUM(", "COUNT("),
    ("MAX(", "MIN("),
    (" DESC ", " "),
    ("DISTINCT ", ""),
    ("COUNT(*)", "*"),
]


def pair(record: dict[str, str]) -> dict[str, str]:
    query = record["response"]
    right, wrong = next(mistake for mistake in MISTAKES if mistake[0] in query)
    return {"prompt": record["prompt"], "chosen": query, "rejected": query.replace(right, wrong)}


def files() -> dict[str, str]:
    lines = {
        name: (QUERIES / name).read_text(encoding="utf-8").splitlines()[:count]
        for name, count in (("train.jsonl", 160), ("heldout.jsonl", 64))
    }
    return {name: "".join(json.dumps(pair(json.loads(line))) + "\n" for line in own) for name, own in lines.items()}


if __name__ == "__main__":
    for name, text in files().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
