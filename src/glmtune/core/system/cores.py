"""How many cores this process may use."""

from functools import cache


@cache
def usable_cores() -> int:
    """Within its affinity and any container's CPU quota."""
    from joblib import cpu_count

    return cpu_count()
