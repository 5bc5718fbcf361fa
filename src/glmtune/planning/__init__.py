"""Estimate a job's memory (`estimator`), and choose the fastest plan that fits. Start at `search`."""
