"""Start a job's ranks (`launcher`), join them (`rendezvous`), and end all if one dies or stalls (`watchdog`)."""
