"""Private. Causal models that transformers implements."""
