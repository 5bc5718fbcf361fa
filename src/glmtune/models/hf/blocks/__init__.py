"""Our forward passes for blocks of transformers' models, by feature. `network.CausalNetwork` applies them."""
