"""A run's HTML report (start at `page`) and its experiment trackers."""
