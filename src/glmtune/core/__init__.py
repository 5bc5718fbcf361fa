"""The types and helpers that every layer shares. Start with `example` and `batch`."""
