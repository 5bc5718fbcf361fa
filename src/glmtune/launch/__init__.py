"""Private. Start a job's processes, and end them all when one dies or stalls."""
