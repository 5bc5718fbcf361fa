"""Constrained decoding with llguidance: replies bound to JSON, to labels or to tool calls. Start at `constraint`."""
