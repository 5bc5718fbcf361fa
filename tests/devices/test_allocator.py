import platform
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from glmtune.core.system.sizes import MIB
from glmtune.devices import allocator, memory

pytestmark = [
    pytest.mark.planned,  # Other tests leave the allocator as it is.
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is controlled"),
]


def blocks(count):
    return [torch.ones(MIB, dtype=torch.uint8) for _ in range(count)]


def page_faults():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def falls_to(ceiling):
    return any(time.sleep(0.01) or memory.resident_bytes() <= ceiling for _ in range(500))


def test_below_the_peak_freed_memory_is_used_again_without_page_faults():
    with allocator.strict(), allocator.reusing_near_the_limit(memory.resident_bytes() + 1024 * MIB, None):
        blocks(64)
        before = page_faults()
        for _ in range(8):
            blocks(32)
        assert page_faults() - before < 32 * MIB // 4096  # Fresh pages would take eight times as many.


@pytest.mark.parametrize("peak, limit", [(48, None), (1024, 96)])
def test_past_the_peak_or_near_the_limit_holes_are_given_back(peak, limit):
    with allocator.strict():
        allocator.give_back_free_memory()
        start = memory.resident_bytes()
        with allocator.reusing_near_the_limit(start + peak * MIB, limit and start + limit * MIB):
            kept = blocks(96)[::4]
            kept.append(torch.ones(8 * MIB, dtype=torch.uint8))  # Too large for a hole, so the process grows.
            assert falls_to(start + 48 * MIB)
            assert all(block.all() for block in kept)


def test_another_threads_large_block_can_be_returned_at_once():
    with allocator.strict(), allocator.reusing_near_the_limit(2**50, None, large_blocks=False):
        with ThreadPoolExecutor(1) as other:
            block = other.submit(torch.ones, 48 * MIB, dtype=torch.uint8).result()
        held = memory.resident_bytes()
        del block
        assert memory.resident_bytes() < held - 40 * MIB
