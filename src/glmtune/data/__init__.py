"""From files to micro-batches, in this order: `sources`, `formats`, `schemas`, `preprocessing`, `store`, `batching`."""
