"""Read, write and quantize weight tensors without holding a whole model in memory. Start at `files` and `writing`."""
