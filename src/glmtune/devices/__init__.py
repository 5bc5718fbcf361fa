"""Measure and limit a device's memory, and recover when it runs out. Start at `memory`."""
