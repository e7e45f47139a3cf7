import itertools

import numpy as np
import pytest

import thunkline as tl
from support import assert_same
from support.devices import to_device
from thunkline.engine.cuda.driver import driver


def placed(array, where):
    if where == "pinned":
        result = tl.pinned_empty(array.shape, array.dtype)
        result[...] = array
        return result
    if where == "cuda:1" and driver().count < 2:
        pytest.skip("needs two GPUs")
    return array.copy() if where == "host" else to_device(array, where)


def fetched(array):
    return array if isinstance(array, np.ndarray) else array.copy_to_host()


@pytest.mark.parametrize(
    ("to", "from_"), list(itertools.product(["host", "pinned", "cuda:0", "cuda:1"], repeat=2))
)
def test_ranges_move_between_any_two_devices(to, from_):
    generator = np.random.default_rng(0)
    sizes = generator.permutation([0, 0, 1, 15, 16, 17, 31, 33, 100, 17_000])
    targets = np.cumsum(sizes + 3) - sizes
    source, expected = generator.integers(0, 256, (2, 17_300), np.uint8)
    sources = generator.integers(0, len(source) - sizes + 1)
    dst, order = placed(expected, to), generator.permutation(len(sizes))
    tl.copy_ranges(
        dst, placed(source, from_), targets[order], sources[order].tolist(), sizes[order]
    )
    for target, start, size in zip(targets, sources, sizes, strict=True):
        expected[target : target + size] = source[start : start + size]
    assert_same(fetched(dst), expected)


@pytest.mark.parametrize("where", ["host", "cuda:0"])
@pytest.mark.parametrize(
    ("targets", "sources", "sizes", "message"),
    [
        ([0, 60], [0, 0], [4, 5], "range 1 does not lie within the 64 bytes of dst"),
        ([0, 8], [0, -1], [4, 4], "range 1 does not lie within the 64 bytes of src"),
        ([0, 8], [0, 0], [4, -4], "range 1 does not lie"),
        ([0, 2**63 - 1], [0, 0], [4, 2], "range 1 does not lie"),
        ([40, 0, 20, 23], [0, 0, 0, 0], [4, 4, 4, 4], "ranges 2 and 3 overlap in dst"),
        ([0, 8], [0], [4, 4], "three lists of integers of one length"),
        ([0.0], [0], [4], "three lists of integers"),
    ],
)
def test_bad_ranges_are_refused_before_any_byte_moves(where, targets, sources, sizes, message):
    dst = placed(np.zeros(8), where)
    with pytest.raises(tl.ThunklineError, match=message):
        tl.copy_ranges(dst, placed(np.ones(8), where), targets, sources, sizes)
    assert not fetched(dst).any()


@pytest.mark.parametrize("where", ["host", "cuda:0"])
def test_blocks_move_within_one_array_unless_one_is_read_and_written(where):
    blocks = placed(np.arange(4), where)
    tl.copy_ranges(blocks, blocks, [0, 24], [8, 16], [8, 8])
    tl.copy_ranges(blocks, blocks, [], [], [])
    with pytest.raises(tl.ThunklineError, match="range 1 reads bytes that range 0 writes"):
        tl.copy_ranges(blocks, blocks, [8, 24], [0, 12], [8, 8])
    assert fetched(blocks).tolist() == [1, 1, 2, 2]


def test_overlaps_are_found_among_many_shuffled_ranges():
    generator, memory = np.random.default_rng(1), np.zeros(1 << 24, np.uint8)
    targets, sizes = generator.choice(len(memory) // 3, 5000, replace=False) * 3, np.full(5000, 3)
    tl.copy_ranges(memory, np.ones(4, np.uint8), targets, sizes * 0, sizes)
    assert memory.sum() == 15000
    targets[77] = targets[4000] + 2
    with pytest.raises(tl.ThunklineError, match="ranges 4000 and 77 overlap"):
        tl.copy_ranges(memory, np.ones(4, np.uint8), targets, sizes * 0, sizes)


def test_an_overlap_of_one_unit_is_found_at_each_place_in_a_dense_table():
    sizes = np.random.default_rng(0).integers(1, 90, 200) * 4
    targets, source = np.cumsum(sizes) - sizes, np.arange(sizes.sum()).astype(np.uint8)
    tl.copy_ranges(memory := np.zeros_like(source), source, targets, targets, sizes)
    np.testing.assert_array_equal(memory, source)
    for index, longer in enumerate(sizes + 4 * np.eye(199, 200, dtype=int)):
        with pytest.raises(tl.ThunklineError, match=f"ranges {index} and {index + 1} overlap"):
            tl.copy_ranges(memory, source, targets, targets, longer)


def test_the_arrays_must_be_contiguous_and_the_target_writable():
    x = np.zeros(8)
    for dst, message in (
        (x[::2], "contiguous"),
        ([0], "got list"),
        (np.frombuffer(bytes(8)), "writable"),
    ):
        with pytest.raises(tl.ThunklineError, match=message):
            tl.copy_ranges(dst, x, [0], [0], [1])
