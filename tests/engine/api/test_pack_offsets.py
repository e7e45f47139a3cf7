import itertools

import numpy as np
import pytest

import thunkline as tl
from support.layouts import arena_of, peak_of
from thunkline.errors import InputError


def instance(seed, count, span=None):
    random = np.random.default_rng(seed)
    starts = random.integers(-5, span or count, count)
    lengths = random.integers(0, random.choice([3, 10, count + 1]), count)
    return random.integers(0, random.choice([4, 50, 10**9]), count), starts, starts + lengths


@pytest.mark.parametrize("time_limit", [0, 0.01])
def test_buffers_that_are_alive_together_share_no_byte(time_limit):
    for seed in range(150):
        buffers, alignment = instance(seed, seed * 3), 2 ** (seed % 7)
        offsets = tl.pack_offsets(*buffers, alignment=alignment, time_limit=time_limit)
        assert offsets.dtype == np.int64
        assert arena_of(offsets, *buffers, alignment) >= peak_of(*buffers)


def test_the_validator_notices_an_overlap():
    assert arena_of([0, 0], [2, 3], [0, 1], [1, 2]) == 3
    with pytest.raises(AssertionError):
        arena_of([0, 1], [2, 3], [0, 0], [1, 2])


def test_a_chain_needs_two_buffers():
    buffers = [64] * 1000, np.arange(1000), np.arange(1000) + 2
    assert arena_of(tl.pack_offsets(*buffers), *buffers) == 128


def smallest_arena(sizes, starts, ends):
    """Some order of dropping the buffers onto each other gives the best layout."""

    def height(order):
        tops = np.zeros(max(ends), int)
        for i in order:
            tops[starts[i] : ends[i]] = tops[starts[i] : ends[i]].max() + sizes[i]
        return tops.max()

    return min(map(height, itertools.permutations(range(len(sizes)))))


def test_the_search_ends_once_it_has_proved_that_the_peak_cannot_be_reached():
    sizes, starts, ends = [3, 2, 2, 1, 1, 2, 3], [0, 0, 1, 1, 2, 3, 4], [1, 2, 3, 4, 5, 4, 5]
    for shift in itertools.product([0, 1], repeat=3):
        buffers = np.add(sizes, [*shift, 0, 0, 0, 0]), starts, ends
        offsets = tl.pack_offsets(*buffers, time_limit=1e6)
        assert arena_of(offsets, *buffers) == smallest_arena(*buffers)


def tiling(seed, count):
    """Cuts of a rectangle, so that a layout without a gap exists."""
    random, pieces = np.random.default_rng(seed), [(0, 1000, 4096)]
    while len(pieces) < count:
        weights = np.array([(end - start) * size for start, end, size in pieces], float)
        start, end, size = pieces.pop(random.choice(len(pieces), p=weights / weights.sum()))
        cut, part = random.integers(start + 1, end), random.integers(1, size)
        in_time = random.random() < (end - start) / (end - start + size / 4)
        pieces += (
            [(start, cut, size), (cut, end, size)]
            if in_time
            else [(start, end, part), (start, end, size - part)]
        )
    starts, ends, sizes = np.transpose(pieces)
    return sizes, starts, ends


def test_the_search_finds_what_the_heuristic_misses():
    instances = [tiling(seed, 50) for seed in range(8)]
    assert any(arena_of(tl.pack_offsets(*buffers), *buffers) > 4096 for buffers in instances)
    for buffers in instances:
        assert arena_of(tl.pack_offsets(*buffers, time_limit=60), *buffers) == 4096


def test_times_may_be_any_integers():
    starts, ends = [-(2**63), 0, 2**62], [0, 2**63 - 1, 2**63 - 1]
    assert arena_of(tl.pack_offsets([5, 4, 1], starts, ends), [5, 4, 1], starts, ends) == 5


@pytest.mark.parametrize(
    ("buffers", "options", "message"),
    [
        (([1, -1], [0, 0], [1, 1]), {}, "buffer 1 has -1"),
        (([1], [3], [2]), {}, r"buffer 0 lives \[3, 2\)"),
        (([1], [0], [1]), {"alignment": 0}, "power of two"),
        (([1], [0], [1]), {"alignment": 48}, "power of two"),
        (([1], [0], [1]), {"alignment": 2.0}, "power of two"),
        (([2**62] * 2, [0, 0], [1, 1]), {}, "overflow"),
        (([2**63], [0], [1]), {}, "overflows"),
        (([2**70], [0], [1]), {}, "64-bit integers"),
        (([1.5], [0], [1]), {}, "integers"),
        (([1, 2], [0], [1]), {}, "of one length"),
        (([1], [0], [1]), {"time_limit": -1}, "time_limit"),
        (([1], [0], [1]), {"time_limit": np.nan}, "time_limit"),
    ],
)
def test_bad_input_is_an_error(buffers, options, message):
    with pytest.raises(InputError, match=message):
        tl.pack_offsets(*buffers, **options)
