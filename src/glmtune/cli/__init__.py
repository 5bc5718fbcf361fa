"""The command line: parse, run a command, print its result. Start with `main`."""
