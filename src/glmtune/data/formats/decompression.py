"""The limit on how far a compressed file may expand. Real text packs 3 to 30 times; padding packs 1,000 times."""

from glmtune.core.errors import InputError
from glmtune.core.system.sizes import MIB

FREE_BYTES, MOST_RATIO = 64 * MIB, 100


def check_unpacked_size(name: str, unpacked: int, packed: int, remedy: str, free: int = FREE_BYTES) -> None:
    if unpacked > free + MOST_RATIO * packed:
        limit = f"{free // MIB} MiB plus {MOST_RATIO} times its packed size"
        raise InputError(f"{name} unpacks to more than the limit of {limit}.", remedy)
