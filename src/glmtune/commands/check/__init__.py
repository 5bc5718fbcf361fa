"""`glmtune check`: prove this machine on tiny models. `catalogue.py` lists the checks, and `runner.py` runs them."""

from glmtune.commands.check.runner import run

__all__ = ["run"]
