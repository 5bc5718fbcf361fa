"""Weight files: safetensors and PyTorch pickles, whole or in shards."""

import pickle
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.files import check_not_lfs_pointer, read_json_object
from glmtune.weights.located import WatchedFile, note_origin, note_pickled_origins, safetensors_offsets
from glmtune.weights.mapped import release_pages

NamedTensors = Iterable[tuple[str, torch.Tensor]]

# Mapping a tensor touches its first pages, which adds up over a mixture's tens of thousands.
_TENSORS_BETWEEN_RELEASES = 64
SAME_MODEL = "config.json and the weight files must come from the same model."
_FETCH_AGAIN = "Download or copy it again."
_RUNS_NO_CODE = "glmtune runs no code from a file. Use the original weights, or convert them to safetensors."


def find_weight_files(folder: Path, names: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")) -> list[Path]:
    """The files of the first layout that the folder has, each checked to be whole."""
    problem = None
    for name in names:
        index = folder / f"{name}.index.json"
        if not (folder / name).is_file() and not index.is_file():
            if any(folder.glob(name.replace(".", "-*-of-*."))):
                problem = problem or _MissingShard(f"{index} is missing: it lists the shards.", _FETCH_AGAIN)
            continue
        try:
            paths = [folder / name] if (folder / name).is_file() else _shards(index)
            for path in paths:
                check_whole(path)
        except _MissingShard as error:
            problem = problem or error  # Published folders index both layouts, and people fetch one.
        else:
            return paths
    raise problem or InputError(f"{folder} has no weights: no {' or '.join(names)}.", "Download them into it.")


def read_tensors(paths: list[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the files' tensors one at a time. They may be memory-mapped, so copy what you keep or change."""
    for path in paths:
        try:
            watched = WatchedFile(path)
            if path.suffix == ".safetensors":
                with safe_open(path, framework="pt") as file:
                    offsets = safetensors_offsets(path)
                    for count, name in enumerate(file.keys(), start=1):
                        tensor = file.get_tensor(name)
                        note_origin(tensor, watched, offsets[name])
                        if count % _TENSORS_BETWEEN_RELEASES == 0:
                            release_pages(tensor)
                        yield name, tensor
            else:
                tensors = _named_tensors(path)
                note_pickled_origins(tensors.values(), watched)
                yield from tensors.items()
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} cannot be read: {first_line(error)}", _FETCH_AGAIN) from error


def can_be_mapped(path: Path) -> bool:
    """Whether a weight file can be memory-mapped. A bare pickle can only be read whole."""
    return path.suffix == ".safetensors" or zipfile.is_zipfile(path)


class _MissingShard(InputError):
    pass


def _shards(index: Path) -> list[Path]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map.", _FETCH_AGAIN)
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name:
            raise InputError(f"{index} names {name}, which is outside its folder.", _FETCH_AGAIN)
        if not (index.parent / name).is_file():
            raise _MissingShard(f"{index.parent / name} is missing; {index.name} lists it.", _FETCH_AGAIN)
    return [index.parent / name for name in names]


def check_whole(path: Path) -> None:
    check_not_lfs_pointer(path)
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt"):
                return
        with path.open("rb") as file:
            start = file.read(2)
        if not start.startswith(pickle.PROTO):  # PyTorch wrote bare pickles before 1.6.
            zipfile.ZipFile(path).close()
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is cut off or damaged ({first_line(error)}).", _FETCH_AGAIN) from error


def unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds Python objects other than tensors.", _RUNS_NO_CODE) from error
    except (OSError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is cut off or damaged ({first_line(error)}).", _FETCH_AGAIN) from error


def _named_tensors(path: Path) -> dict[str, torch.Tensor]:
    loaded = unpickle(path)
    if not isinstance(loaded, dict) or not all(isinstance(value, torch.Tensor) for value in loaded.values()):
        raise InputError(f"{path} is not a table of named tensors.", _RUNS_NO_CODE)
    return loaded
