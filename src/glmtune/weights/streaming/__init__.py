"""Frozen matrices that wait outside the device. Start at `fetcher`; `rows` says where they are, `cache` stores some."""
