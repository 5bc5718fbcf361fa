"""Our streaming writer and mapped reading, against the safetensors library."""

import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from glmtune.weights import writing
from glmtune.weights.files import find_weight_files, read_tensors
from glmtune.weights.mapped import copy_by_tiles
from glmtune.weights.writing import DeferredTensor, write_tensors


@pytest.mark.parametrize("shard_bytes", [2**30, 100])
def test_the_library_reads_what_we_stream(shard_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(writing, "_PIECE_BYTES", 16)
    tensors = {str(dtype): (torch.randn(3, 7) * 9).to(dtype).T for dtype in reversed(writing._DTYPES)}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(3, 0), "joined": torch.randn(5, 2)}
    pending = {name: DeferredTensor.of(tensor) for name, tensor in tensors.items()}
    pending["joined"] = DeferredTensor.stacked([DeferredTensor.of(part) for part in tensors["joined"].split(2)])
    write_tensors(pending, tmp_path, "model")
    files = find_weight_files(tmp_path)
    assert (len(files) > 1) == (shard_bytes == 100)
    read = {name: tensor for path in files for name, tensor in load_file(path).items()}
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)


def test_a_tensor_of_another_size_than_promised_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="gave 0 bytes"):
        write_tensors({"empty": DeferredTensor((4,), torch.float32, lambda: iter([torch.zeros(0)]))}, tmp_path, "model")


@pytest.mark.skipif(sys.platform != "linux", reason="pages are released on Linux only")
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_leaves_resident_memory_as_it_is_copied(name, tmp_path):
    weight, path = torch.randn(4096, 1024), tmp_path / name
    (save_file if name.endswith("safetensors") else torch.save)({"weight": weight}, path)
    copy = torch.empty(4096, 1024, dtype=torch.float64)
    for _, mapped in read_tensors([path]):
        copy_by_tiles(copy, mapped)
        assert sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path)) < weight.nbytes / 4
        assert torch.equal(mapped, weight)
    assert torch.equal(copy, weight.double())
