"""The child process of `glmtune check`. It prints a line of JSON for each check."""

import json
import logging
import os
import sys
import traceback
from dataclasses import asdict
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path

from glmtune.commands.check.bench import Bench
from glmtune.commands.check.catalogue import CHECKS, Outcome
from glmtune.core.errors import GlmtuneError, first_line
from glmtune.core.system.extras import hide_triton_from_a_cpu_build
from glmtune.core.system.garbage_collection import collect_less_often


def outcome_of(name: str, bench: Bench) -> Outcome:
    """Run one check. It fails if a kernel gives way to its plain form meanwhile."""
    module, function = CHECKS[name].function.split(".")
    logger, warnings = logging.getLogger("glmtune.ops.kernels"), BufferingHandler(1000)
    logger.addHandler(warnings)
    try:
        outcome = getattr(import_module(f"glmtune.commands.check.{module}"), function)(bench, *CHECKS[name].arguments)
    except GlmtuneError as error:
        return Outcome("failed", " ".join(str(error).splitlines()))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(
            "failed", f"{type(error).__name__}: {first_line(error)} ({Path(place.filename).name}:{place.lineno})"
        )
    finally:
        logger.removeHandler(warnings)
    if warnings.buffer:
        return Outcome("failed", f"{warnings.buffer[0].getMessage()} {outcome.detail}", outcome.figures)
    return outcome


def _is_cuda_sound() -> bool:
    """After some errors, such as an illegal address, every later call in the process fails."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def main() -> None:
    collect_less_often()
    hide_triton_from_a_cpu_build()
    job, results = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print, some of them from C.
    bench = Bench(Path(sys.argv[2]), job["device"], job["dtype"], job["time_limit"])
    for name in job["names"]:
        outcome = outcome_of(name, bench)
        print(json.dumps([asdict(outcome), outcome.status != "failed" or _is_cuda_sound()]), file=results, flush=True)


if __name__ == "__main__":
    main()
