"""Share a run folder between ranks."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.checksums import check_checkpoint
from glmtune.core.system.launcher_environment import OWN_LAUNCHER, rank_info
from glmtune.distributed.context import DistributedContext
from glmtune.training.checkpoint.run_folder import RunFolder


@contextmanager
def rank_folder(folder: RunFolder, world: DistributedContext) -> Iterator[RunFolder]:
    """Give rank 0 the locked folder, and each other rank a scratch copy of its log, so all decide alike."""
    with ExitStack() as stack:

        def lock() -> dict[str, bytes]:
            stack.enter_context(folder.locked())
            folder.repair_logs()
            (folder.path / "stacks.txt").unlink(missing_ok=True)
            logs = [folder.path / "metrics.jsonl"] if world.size > 1 else []
            return {path.name: path.read_bytes() for path in logs if path.is_file()}

        logs = world.from_main("for the run folder", lock)
        if world.is_main:
            yield folder
            return
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="glmtune-", dir=os.environ.get(OWN_LAUNCHER)))
        )
        for name, content in logs.items():
            (scratch / name).write_bytes(content)
        yield RunFolder(scratch)


def check_all_can_read(checkpoint: Path, world: DistributedContext) -> None:
    """Check the checkpoint once on each node, which may have its own copy."""
    place, problem = rank_info(), None
    if place and not world.is_main and place.local_rank == 0:
        try:
            check_checkpoint(checkpoint)
        except InputError as error:
            problem = first_line(error)
    elif not checkpoint.is_dir():
        problem = "It is missing."
    for rank, found in enumerate(world.gather("whether the checkpoint is there", problem)):
        if found:
            raise InputError(
                f"Rank {rank} cannot see {checkpoint} as the first node has it. {found}",
                "To resume, keep --output on a shared disk, or copy that folder to the same path on every node.",
            )
