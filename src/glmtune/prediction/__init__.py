"""Answer the records of a file, and write them back with their predictions. Start with `predictor`."""
