"""Refuse decompression bombs. Real text compresses 3 to 30 times, padding 1,000 times."""

from glmtune.core.errors import InputError
from glmtune.core.system.sizes import MIB

FREE_BYTES, MAX_RATIO = 64 * MIB, 100


def check_unpacked_size(name: str, unpacked: int, packed: int, remedy: str, free: int = FREE_BYTES) -> None:
    if unpacked > free + MAX_RATIO * packed:
        limit = f"{free // MIB} MiB plus {MAX_RATIO} times its packed size"
        raise InputError(f"{name} unpacks to more than the limit of {limit}.", remedy)
