"""The files that a finished job has written. They are all that the page offers for download."""

from pathlib import Path

from glmtune.web.jobs.confinement import OUTPUT_OPTIONS
from glmtune.web.jobs.job import Job
from glmtune.web.workspace import Workspace


def output_files(job: Job, workspace: Workspace) -> dict[str, Path]:
    """A table of `eval` or `predict`, whose writer keeps formulas from running, or the files of an export."""
    if job.request.command not in ("eval", "predict", "export") or job.state() != "finished":
        return {}
    named = [
        Path(str(job.request.options[name])).expanduser() for name in OUTPUT_OPTIONS if name in job.request.options
    ]
    outputs = [workspace.inside(path) for path in named if workspace.holds(path)]
    paths = [path for output in outputs for path in (sorted(output.iterdir()) if output.is_dir() else [output])]
    return {path.name: path for path in paths if workspace.holds(path) and path.is_file() and path.name[0] != "."}
