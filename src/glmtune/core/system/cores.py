"""How many cores this process may use."""

from functools import cache


@cache
def usable_cores() -> int:
    """Count cores within the CPU affinity and any container quota."""
    from joblib import cpu_count

    return cpu_count()
