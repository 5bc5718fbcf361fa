"""Read, write and quantise weight tensors without holding a whole model in memory. Start at `files` and `writing`."""
