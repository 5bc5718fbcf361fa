"""The training loop, its schedule and its callbacks. Start at `loop`; saving and resuming are in `checkpoint`."""
