"""Decoding: greedy, sampled or by beam search.

Start at `generator`, the token loop. `scheduler` admits its requests to the slots that `prefix_cache` lends out, and
`continuation` runs the passes. `decoding` and `streaming` are built on it.
"""
