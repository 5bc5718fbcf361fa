"""What training minimizes. Start at `base`; `cross_entropy` is the loss of fine-tuning and pre-training.

`pairs` has DPO, ORPO and SimPO, and `kto` has KTO. The log-softmax and its gradient are in `ops/chunked_head.py`.
"""
