"""Write and read the data files and chat templates that tests use."""
