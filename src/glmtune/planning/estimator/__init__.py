"""Estimate a job's peak memory by a dry run on fake tensors. Start at `estimate`."""
