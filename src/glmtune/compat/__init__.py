"""Every private name of another library that glmtune uses, one module for each library.

tests/compat fails when an upgrade moves one. Other tools' flags are in `glmtune.cli.compat`.
"""
