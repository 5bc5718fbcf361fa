"""What is trained: LoRA, P-tuning, some layers or all. Start at `tuned.TunedModel`, a network with its method."""
