"""Write and read the data files, chat templates and checkpoints that tests use."""
