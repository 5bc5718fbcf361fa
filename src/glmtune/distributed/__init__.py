"""Communication between ranks (`context`), and how each kind of parallelism places the weights (`replicated` first)."""
