"""The routed experts of a mixture of experts. Start at `routed.Experts`; `grouped` is the matmul under it."""
