"""Parse and format sizes such as 24GiB."""

import re

MIB, GIB = 2**20, 2**30
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b?)", re.IGNORECASE | re.ASCII)


def parse_size(value: object) -> int:
    """Parse a size into bytes. GB is 10^9; GiB and a bare G are 2^30, as in schedulers."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise ValueError("should be an amount such as 24GiB or 500MB")
    number, prefix, binary, byte = match.groups()
    if len(number) > 30:
        raise ValueError("has too many digits")
    size = int(float(number) * (1000 if byte and not binary else 1024) ** " kmgt".index((prefix or " ").lower()))
    if not prefix and size < MIB:
        raise ValueError(f"needs a unit, as in {number}GiB")
    if size <= 0:
        raise ValueError("should be above zero")
    return size


def show_size(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"
