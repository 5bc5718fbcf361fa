"""The key-value cache of a sequence that is being generated."""

from torch import Tensor

_BLOCK_TOKENS = 256
"""A cache grows by this much at a time, so that a generous limit on length costs nothing until it is used."""


class KVCache:
    """The keys and values of one sequence by layer, including any P-tuning prefix. Not for use with autograd."""

    def __init__(self, max_length: int = 0) -> None:
        """Space is allocated ahead only up to `max_length` tokens, which is what the memory plan counts."""
        self._max_length = max_length
        self._buffers: dict[int, list[Tensor]] = {}
        self._lengths: dict[int, int] = {}
        self.recurrent: dict[int, tuple[Tensor, Tensor]] = {}
        """Each recurrent layer's convolution tail and state. They are replaced, never changed, so forks share them."""

    def length(self, layer: int) -> int:
        return self._lengths.get(layer, 0)

    def append(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new [groups, tokens, size] keys and values, whose sizes may differ. Return views of all so far."""
        start = self.length(layer)
        end = self._lengths[layer] = start + keys.shape[1]
        buffers = self._buffers.get(layer) or [keys[:, :0], values[:, :0]]
        if end > buffers[0].shape[1]:
            capacity = max(end, min(end + _BLOCK_TOKENS, self._max_length))
            buffers = self._buffers[layer] = [_copy(each, start, capacity) for each in buffers]
        buffers[0][:, start:end], buffers[1][:, start:end] = keys, values
        return buffers[0][:, :end], buffers[1][:, :end]

    def fork(self) -> "KVCache":
        """Return a cache with the same contents, for a sequence that goes on differently."""
        fork = KVCache(self._max_length)
        fork._lengths, fork.recurrent = dict(self._lengths), dict(self.recurrent)
        for layer, buffers in self._buffers.items():
            fork._buffers[layer] = [_copy(each, self._lengths[layer], each.shape[1]) for each in buffers]
        return fork


def _copy(buffer: Tensor, length: int, capacity: int) -> Tensor:
    copy = buffer.new_empty(len(buffer), capacity, buffer.shape[2])
    copy[:, :length] = buffer[:, :length]
    return copy
