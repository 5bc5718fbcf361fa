"""Parse a generated reply into reasoning, text and tool calls. Start at `parser.py`."""
