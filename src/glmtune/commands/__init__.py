"""The Python API, one module for each command. A command wires builders together; start at `train`."""
