"""Private. One module a command: each assembles the parts below it."""
