"""`compare`'s result for a terminal: a column for each run."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from glmtune.core.system.messages import escape_line
from glmtune.reporting.comparison_table import comparison_table

_LABEL_WIDTH, _COLUMN_WIDTH = 24, 15
_PIPED_WIDTH = 10_000


def show_comparison(result: dict[str, Any]) -> None:
    """Print the table, in several parts if the terminal is too narrow for all the runs."""
    console, runs = Console(), result["runs"]
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    sections, at_once = comparison_table(runs), max((console.width - _LABEL_WIDTH) // _COLUMN_WIDTH, 1)
    for first in range(0, len(runs), at_once):
        shown = slice(first, first + at_once)
        table = Table(box=None, pad_edge=False)
        table.add_column(no_wrap=True)
        for run in runs[shown]:
            table.add_column(Text(escape_line(run["name"])), overflow="fold")
        for heading, rows in sections.items():
            table.add_row(Text(heading if rows else "No option differs", "bold"))
            for label, cells in rows.items():
                table.add_row(*(Text(escape_line(cell)) for cell in (f"  {label}", *cells[shown])))
        console.print(table)
        console.print()
    last = f"The page is {result['output']}." if result["output"] else "--output compare.html draws the curves."
    print(*map(escape_line, [*result["notes"], last]), sep="\n")
