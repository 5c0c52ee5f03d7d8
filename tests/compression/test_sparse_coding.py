import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gsbp_ray.compression.baselines.sparse_coding import IndexCode, pack, packed_size, unpack

QUICK = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@QUICK
@given(st.integers(1, 30), st.lists(st.integers(0, 2**30), min_size=1, max_size=20))
def test_numbers_come_back_from_their_bits(bits, numbers):
    numbers = torch.tensor(numbers) % 2**bits
    packed = pack(numbers, bits)
    assert packed.nbytes == packed_size(len(numbers), bits)
    assert torch.equal(unpack(packed, len(numbers), bits), numbers)


@QUICK
@given(st.integers(1, 5000), st.floats(0, 1))
def test_indices_come_back_wherever_they_lie(limit, density):
    count = max(round(density**3 * limit), 1)
    scattered = torch.randperm(limit, generator=torch.Generator().manual_seed(0))[:count]
    first = torch.arange(count)
    rows = torch.stack([first, first + limit - count, scattered.sort().values])
    code = IndexCode(count, limit)
    packed = code.encode(rows)
    assert packed.shape == (3, code.size)
    assert code.size <= count * (2.5 + math.log2(limit / count)) / 8 + 2
    assert torch.equal(code.decode(packed), rows)
