"""GPU kernels in Triton: Liger's gate, and our own for what Liger and torch lack. `registration.py` lists them lazily.

Each has the signature of its operation's plain form, records no gradients, and allocates no more than that form does,
which is what the memory estimate traces. They compute in float32, and their offsets have 64 bits.
"""
