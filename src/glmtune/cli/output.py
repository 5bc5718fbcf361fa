"""Print a command's result as text or JSON, with control characters escaped."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.text import Text

from glmtune.cli.check_text import check_lines
from glmtune.cli.compare_text import show_comparison
from glmtune.cli.eval_text import eval_lines
from glmtune.cli.plan_text import plan_text
from glmtune.core.system.messages import escape_controls, escape_json, escape_line


@contextmanager
def prints_on_stderr() -> Iterator[None]:
    """Keep standard output for the result, whatever libraries, users' functions and their subprocesses print."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def show_json(result: dict[str, Any]) -> None:
    """Print the result row by row: a large step's rows take hundreds of megabytes as one string."""
    encoder = json.JSONEncoder(ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8")

    def encode(value: Any) -> str:
        return escape_json(encoder.encode(value))

    if "rows" not in result:
        print(encode(result))
        return
    print(encode({name: value for name, value in result.items() if name != "rows"})[:-1], end=', "rows": [')
    for number, row in enumerate(result["rows"]):
        print(", " * (number > 0) + encode(row), end="")
    print("]}")


def show(command: str, result: dict[str, Any]) -> None:
    if command == "export":  # Its differences have been shown as warnings.
        result = {name: f"{value:.1e}" if isinstance(value, float) else value for name, value in result.items()}
        del result["differences"]
    if command == "plan":
        print(escape_controls(plan_text(result)))
        return
    if command == "compare":
        show_comparison(result)
        return
    if command == "check":
        print(*check_lines(result), sep="\n")
        return
    if command == "eval":
        print(*eval_lines(result), sep="\n")
        return
    _show_rows(result.get("rows", []))
    for name, value in result.items():
        if value is not None and name not in ("rows", "records", "length_histogram"):
            print(escape_line(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}"))


def _show_rows(rows: list[dict[str, Any]]) -> None:
    console = Console(soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    if rows:
        console.print(Text("Targets are green." if coloured else "Targets are between ⟦ and ⟧."))
    for row in rows:
        targets = sum(target >= 0 for target in row["target_ids"])
        record = f"{row['record']}, {row['reply']}" if "reply" in row else row["record"]
        console.print(Text(escape_controls(f"\n{record}: {len(row['input_ids'])} tokens, {targets} targets"), "bold"))
        text = Text()
        for span in row["spans"]:
            marked = f"⟦{span['text']}⟧" if span["target"] and not coloured else span["text"]
            text.append(escape_controls(marked), "green" if span["target"] else "dim")
        console.print(text)
    if rows:
        console.print()
