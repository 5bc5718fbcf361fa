"""Learning from rewards: prompts, reward functions, and the replies that GRPO samples. Start at `batches`."""
