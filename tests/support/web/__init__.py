"""Helpers that start `glmtune ui` and drive its page in a browser."""
