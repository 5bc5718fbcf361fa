"""Find a model's folder and load its weights. Start at `folder`, then `weight_store` and `loader`."""
