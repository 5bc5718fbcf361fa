"""Helpers that read exports back, with transformers and with llama.cpp."""
