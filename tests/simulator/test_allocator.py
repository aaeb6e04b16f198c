"""The bookkeeping of the caching allocator."""

import itertools
import random

import pytest
import torch

from trainer_plugins.simulator._memory.allocator import Allocator


def walk(seed, allocate, free):
    """Allocates and frees at random, and yields what is held after each."""
    chance, held = random.Random(seed), []
    for _ in range(400):
        if held and chance.random() < 0.45:
            free(held.pop(chance.randrange(len(held))))
        else:
            held.append(allocate(int(2 ** chance.uniform(0, 26))))
        yield held


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_all_come_back(seed):
    allocator = Allocator(2**28)
    for held in walk(seed, allocator.allocate, allocator.free):
        spans = sorted((block.address, block.address + block.size) for block in held)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        assert (
            sum(b.size for b in held)
            == allocator.allocated
            <= allocator.needed
            <= allocator.reserved
        )
    for block in held:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.needed, allocator.reserved) == (0, 0, 0)


@pytest.mark.gpu
@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_cudas_own(seed):
    allocator, pool = Allocator(2**40), torch.cuda.MemPool()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def allocate(size):
        return allocator.allocate(size), torch.UntypedStorage(size, device="cuda")

    with torch.cuda.use_mem_pool(pool):
        for _ in walk(seed, allocate, lambda pair: allocator.free(pair[0])):
            allocated = torch.cuda.memory_allocated() - before[0]
            assert allocator.allocated == pytest.approx(allocated, rel=0.02, abs=2**20)
        assert allocator.reserved == pytest.approx(
            torch.cuda.memory_reserved() - before[1], rel=0.05
        )
