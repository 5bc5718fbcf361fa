"""Options in; a model, a data set, a plan or a callback out. Start at `setup`, which every command opens first."""
