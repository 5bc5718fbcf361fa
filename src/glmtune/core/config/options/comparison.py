"""Options of `compare`."""

from glmtune.core.config.options.base import OUTPUT, Options, option
from glmtune.core.config.options.fields import Paths, PathText


class CompareOptions(Options):
    """Show how runs' options and results differ."""

    runs: Paths = option(OUTPUT, ..., "run folder or training file; the flag is optional; repeatable", min_length=1)
    output: PathText | None = option(OUTPUT, None, "also write this .html page, with the runs' curves together")
    overwrite: bool = option(OUTPUT, False, "replace an --output that is not an earlier comparison")
