"""Private. GLM-10B-chinese and the smaller blank-filling GLMs, from the hub or from model-parallel shards."""
