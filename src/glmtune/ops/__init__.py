"""Private. Attention by segment, the chunked loss, and the small steps of a layer."""
