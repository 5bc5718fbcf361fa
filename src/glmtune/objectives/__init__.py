"""What training minimises. Start at `base.Objective`; `cross_entropy` is the loss of fine-tuning and pre-training."""
