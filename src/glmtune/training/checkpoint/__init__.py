"""Save checkpoints and resume from them. Start with `run_folder`."""
