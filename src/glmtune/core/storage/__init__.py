"""Read and write files safely. Start with `manifest` and `files`."""
