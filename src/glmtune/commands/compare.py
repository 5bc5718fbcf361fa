"""The `compare` command: read run folders, whatever state they are in, and set them side by side."""

import glob
from collections import Counter
from pathlib import Path
from typing import Any

from glmtune.core.config.options import CompareOptions
from glmtune.core.config.resolve import read_config
from glmtune.core.errors import InputError
from glmtune.core.storage.files import did_you_mean_path, write_atomically
from glmtune.reporting.comparison import StoredRun, compare_runs
from glmtune.reporting.facts import History
from glmtune.reporting.page import COMPARISON_MARK, render_comparison
from glmtune.training.best import EVAL_SET
from glmtune.training.checkpoint.run_folder import RunFolder

_RECORD = "run.yaml"


def run(options: CompareOptions) -> dict[str, Any]:
    page = Path(options.output) if options.output else None
    if page:
        _check_page(page, options.overwrite)
    runs = _read_runs(options.runs)
    result = compare_runs(runs) | {"output": options.output}
    if page:
        try:
            page.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(page, render_comparison(runs, result))
        except OSError as error:
            raise InputError(f"--output {page} cannot be written: {error.strerror}.", "Choose another.") from error
    return result


def _check_page(page: Path, overwrite: bool) -> None:
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"--output {page} is not the name of a page.", "Name a file such as compare.html.")
    if page.exists() and not overwrite and not _is_comparison(page):
        raise InputError(f"{page} exists, and is not a comparison.", "Choose another --output, or pass --overwrite.")


def _is_comparison(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return COMPARISON_MARK.encode() in file.read(500)
    except OSError:
        return False


def _read_runs(names: list[str]) -> list[StoredRun]:
    """Read each run once, and refuse all the names that are none together."""
    folders: dict[Path, Path] = {}
    problems = []
    for name in names:
        # A Windows shell expands no pattern, and `runs/*` may match an earlier page.
        matches = [] if Path(name).exists() else sorted(glob.glob(name))  # noqa: PTH207
        for path in (path for path in map(Path, matches or [name]) if not _is_comparison(path)):
            try:
                folder = _run_folder(path)
                folders.setdefault(folder.resolve(), folder)
            except InputError as error:
                problems.append(str(error))
    if problems or not folders:
        raise InputError("\n".join(problems) or f"{names[0]} is a comparison, not a run.")
    repeats = Counter(resolved.name for resolved in folders)
    return [_read(each.name if repeats[each.name] == 1 else str(given), each) for each, given in folders.items()]


def _run_folder(path: Path) -> Path:
    """The folder that a name stands for: itself, that of a run's own file or result, or a training file's `output`."""
    if not path.exists():
        raise InputError(f"{path}: no such folder.", did_you_mean_path(path))
    if (path / _RECORD).is_file():
        return path
    values = read_config(path)[0] if path.suffix.lower() in (".yaml", ".yml", ".json") else {}
    if (path.name in ("final", "best") or (path.name == _RECORD and "format_version" in values)) and (
        path.parent / _RECORD
    ).is_file():
        return path.parent
    if isinstance(output := values.get("output") or values.get("output_dir"), str):  # The latter is LLaMA-Factory's.
        if not (Path(output).expanduser() / _RECORD).is_file():
            raise InputError(f"{path}: nothing has been trained in {output} yet.", "Train it first, or leave it out.")
        return Path(output).expanduser()
    inner = path.is_dir() and any(path.glob(f"*/{_RECORD}"))
    remedy = f"To compare the runs in it, give {path / '*'}." if inner else "Give the --output of a train command."
    raise InputError(f"{path} is not a run that has begun: it has no {_RECORD}.", remedy)


def _read(name: str, path: Path) -> StoredRun:
    folder, history, eval_set = RunFolder(path), History(), None
    if "format_version" not in (record := read_config(path / _RECORD)[0]):
        raise InputError(f"{path / _RECORD} is not the record of a run.", "Give the --output of a train command.")
    try:
        summary, rows = folder.read_summary(), folder.metric_rows()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check its permissions.") from error
    for row in rows:
        eval_set = row.pop(EVAL_SET, eval_set)  # A checksum, not a metric.
        history.add(row)
    is_running = summary is None and folder.is_locked
    return StoredRun(name, str(path), record, history, summary, is_running, eval_set and str(eval_set))
