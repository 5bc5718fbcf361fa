"""Score a model: `scoring.py` runs it, and `judging.py` gives its replies the metrics that fit the references."""
