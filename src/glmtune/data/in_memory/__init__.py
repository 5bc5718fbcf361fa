"""Records passed from Python: `arguments` finds them, `containers` and `values` convert them, `files` holds them."""
