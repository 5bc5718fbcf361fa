"""What training minimizes. Start at `base.Objective`; `cross_entropy` is the loss of fine-tuning and pre-training.

The log-softmax and its gradient are computed in `ops/chunked_head.py`.
"""
