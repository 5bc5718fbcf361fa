"""Decoding: greedy, sampled or by beam search. Start at `generator`; `decoding` and `streaming` are built on it."""
