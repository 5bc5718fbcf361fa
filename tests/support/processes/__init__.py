"""Start, break and kill the processes of a job. Start at `forks`."""
