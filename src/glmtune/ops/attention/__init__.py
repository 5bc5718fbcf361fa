"""Attention over packed examples. `segments` defines the attention mask; `registry` lists the faster kernels."""
