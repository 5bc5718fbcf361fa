"""What each `--task` adds to `train`, `plan` and `eval`: its steps, objective and evaluation. Start at `base.Task`."""
