"""Private. Decoding and text metrics."""
