"""Checks the planner's layouts, and shares nothing with it."""

import numpy as np


def arena_of(offsets, sizes, starts, ends, alignment=1):
    """The arena's size, once no two buffers that are alive together are seen to share a byte."""
    offsets, sizes, starts, ends = map(np.asarray, (offsets, sizes, starts, ends))
    assert offsets.shape == sizes.shape
    assert (offsets >= 0).all()
    assert not (offsets % alignment).any()
    tops = offsets + sizes
    for time in np.unique(starts):
        [alive] = np.nonzero((starts <= time) & (time < ends) & (sizes > 0))
        alive = alive[np.argsort(offsets[alive])]
        assert (tops[alive[:-1]] <= offsets[alive[1:]]).all()
    return tops[starts < ends].max(initial=0)


def peak_of(sizes, starts, ends):
    """The most bytes that are alive at once."""
    changes = np.concatenate([sizes, np.negative(sizes)])
    return changes[np.lexsort((changes, np.concatenate([starts, ends])))].cumsum().max(initial=0)
