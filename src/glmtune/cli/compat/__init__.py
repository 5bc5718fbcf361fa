"""Translate other tools' command lines into glmtune's. Start with `translate`."""
