"""Translate a LLaMA-Factory YAML file and its overrides into glmtune commands. Start with `translate`."""
