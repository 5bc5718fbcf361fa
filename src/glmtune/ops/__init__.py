"""Tensor operations that know no model: attention, the chunked loss head, matmul, and the registry of kernels."""
