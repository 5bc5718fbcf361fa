"""Find the `mp_rank_NN_model_states.pt` files of a model-parallel checkpoint."""

import re
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_text

_PATTERN = "mp_rank_*_model_states.pt"


def find_shard_folder(folder: Path) -> Path | None:
    """Return the subfolder that a tag file names, or the folder itself if it holds shards."""
    for tag_file in (folder / "latest_checkpointed_iteration.txt", folder / "latest"):
        if tag_file.is_file():
            tag = read_text(tag_file).strip()
            if re.fullmatch(r"\w[\w.-]*", tag) and (folder / tag).is_dir():
                return folder / tag
            if not any(folder.glob(_PATTERN)):
                raise InputError(
                    f"{tag_file} names {tag!r}, which is not a folder there.", "Correct it, or name that folder."
                )
    return folder if any(folder.glob(_PATTERN)) else None


def find_shards(folder: Path, at_least: int = 1) -> list[Path]:
    """Return the shards in rank order, each checked to be complete."""
    from glmtune.weights.files import check_whole  # It imports torch.

    ranks = [int(rank) for path in folder.glob(_PATTERN) if (rank := path.name.split("_")[2]).isdigit()]
    paths = [folder / _PATTERN.replace("*", f"{rank:02}") for rank in range(max([at_least - 1, *ranks]) + 1)]
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} is missing: the checkpoint has {len(paths)} shards or more.", "Copy it again.")
        check_whole(path)
    return paths
