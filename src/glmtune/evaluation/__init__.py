"""The parts of `glmtune eval`. Start at `scoring`, which runs the model; `metrics` scores its replies."""
