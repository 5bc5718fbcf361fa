"""Read the data sets of LLaMA-Factory's `dataset_info.json`, and sample a data set. Start with `entries`."""
