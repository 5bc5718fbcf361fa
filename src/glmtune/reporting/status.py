"""A run's status file: what the report says that the metrics do not, for `glmtune ui` to read."""

import os
from dataclasses import asdict

from glmtune.core.storage.files import json_text
from glmtune.reporting.facts import RunFacts
from glmtune.reporting.findings import find_problems


def status_text(run: RunFacts) -> str:
    status = {
        "format_version": 1,
        "pid": os.getpid(),
        "state": run.state,
        "error": run.error,
        "peak_bytes": run.peak_bytes,
        "predicted_peak_bytes": max(run.predicted.values(), default=None),
        "groups": run.latest_groups,
        "findings": [asdict(finding) for finding in find_problems(run)],
    }
    return json_text(status)
