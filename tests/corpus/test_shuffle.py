import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tetherlm.corpus.shuffle import EpochOrder, Permutation


@given(st.integers(0, 70_000) | st.sampled_from([4096, 4097, 8191, 8192, 8193, 65536]), st.integers())
def test_a_permutation_has_every_value_once_however_it_is_read(size, seed):
    permutation = Permutation(size, seed)
    whole = permutation.take(0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(permutation.take(size // 3, size // 2), whole[size // 3 : size // 2])


@pytest.mark.parametrize("size", [2**24, 2**24 + 1, 10**9, 10**15])
def test_a_huge_permutation_is_distinct_and_even(size):
    values = Permutation(size, 0).take(size - 50_000, size)
    assert len(np.unique(values)) == 50_000
    assert values.min() >= 0 and values.max() < size
    assert chi_square(np.bincount(values * 100 // size)) < 1.5


def chi_square(counts):
    """Per degree of freedom: near 1 when the counts are uniform."""
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum() / (counts.size - 1)


@pytest.mark.parametrize("size", [5000, 1_000_003, 2**23, 10**10])
def test_neighbouring_positions_are_independent(size):
    values = Permutation(size, 3).take(0, min(size, 200_000))
    for lag in 1, 2, 1 << size.bit_length() // 2:
        if lag < len(values) // 2:
            for cells in values * 16 // size, values % 16:
                assert chi_square(np.bincount(cells[lag:] * 16 + cells[:-lag], minlength=256)) < 1.35


@pytest.mark.parametrize("size", [10, 5000])
def test_any_value_is_as_likely_to_come_first(size):
    firsts = np.array([Permutation(size, seed).take(0, 1)[0] for seed in range(1500)])
    assert chi_square(np.bincount(firsts * 10 // size)) < 2.7


@given(st.integers(1, 3000), st.integers(1, 50), st.integers(1, 20), st.integers(0, 9))
def test_buffers_share_out_every_example_once(size, run, runs_per_buffer, seed):
    order = EpochOrder(size, run, runs_per_buffer, seed, 0)
    seen = []
    while len(seen) < size:
        buffer = order.buffer_at(len(seen))
        examples = [example for run in order.runs(buffer) for example in run]
        assert order.start(buffer) == len(seen)
        assert order.within(buffer).size == len(examples)
        seen += examples
    assert sorted(seen) == list(range(size))
