"""Optional libraries, imported when they are needed."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

from glmtune.core.errors import InputError


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    if not find_spec(module.partition(".")[0]):
        raise InputError(
            f"{needed_for} needs {module}, which is not installed.", f"In glmtune's folder: pip install '.[{extra}]'"
        )
    return import_module(module)


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Make a module seem not to be installed."""
    before = sys.modules.get(module)
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if before is None:
            del sys.modules[module]
        else:
            sys.modules[module] = before


def hide_triton_from_a_cpu_build() -> None:
    """For glmtune's own processes. torch imports Triton wherever it is installed, which takes 80 MiB."""
    if find_spec("triton") and any(each.version.endswith("+cpu") for each in metadata.distributions(name="torch")):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


@cache
def bitsandbytes() -> Any:
    """Import `bitsandbytes.functional`, hiding `kernels` so that it fetches no code from the hub."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with hidden("kernels"):
        return import_extra("bitsandbytes", "quantize", "--quantize nf4 or --optimizer adamw-8bit").functional
