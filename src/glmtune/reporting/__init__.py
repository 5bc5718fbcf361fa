"""Private. The page that shows a run, and the trackers that it can be sent to."""
