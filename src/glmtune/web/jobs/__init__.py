"""The page's jobs: a `request` is checked, stored as a `job` in its run's folder, and started by the `queue`."""
