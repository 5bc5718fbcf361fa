"""Order examples into steps and pack them into micro-batches. Start at `order.py`."""
