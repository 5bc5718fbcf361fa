"""What training minimizes. Start at `base.Objective`; `cross_entropy` is the loss of fine-tuning and pre-training."""
