"""One histogram op with a body for the CPU and one for CUDA.

Each block counts its share in a row of a workspace, and then adds that row to the result. The
engine clears both before every run.

Run it with `python examples/histogram.py [cuda]`. `NUMBA_ENABLE_CUDASIM=1` stands in for a GPU.
"""

import sys
from typing import Any

import numpy as np
from numba import cuda

import thunkline as tl

LEAST_SHARE, MOST_BLOCKS = 1024, 64


def tiling(x: Any, low: Any, high: Any, bins: Any) -> tl.Tiling:
    blocks = np.minimum((x.size + LEAST_SHARE - 1) // LEAST_SHARE, MOST_BLOCKS)
    share = (x.size + blocks - 1) // np.maximum(blocks, 1)
    return tl.Tiling(blocks, data=(share, bins / (high - low)), threads=32)


@cuda.jit
def histogram_on_gpu(
    x: Any, low: float, high: float, bins: int, counts: Any, rows: Any, share: int, scale: float
) -> None:
    block, thread, threads = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    for i in range(block * share + thread, (block + 1) * share, threads):
        if i < x.size and low <= x[i] < high:
            slot = int((x[i] - low) * scale)
            cuda.atomic.add(rows, (block, slot if slot < bins else bins - 1), 1)
    cuda.syncthreads()
    for slot in range(thread, bins, threads):
        cuda.atomic.add(counts, slot, rows[block, slot])


@tl.kernel(
    outputs=lambda x, low, high, bins: tl.desc(bins, np.int64),
    workspace=lambda x, low, high, bins: tl.desc(
        (tiling(x, low, high, bins).blocks, bins), np.int32
    ),
    tiling=tiling,
    zeroed=("counts", "rows"),
    cuda=histogram_on_gpu,
)
def histogram(
    x: Any,
    low: float,
    high: float,
    bins: int,
    counts: Any,
    rows: Any,
    share: int,
    scale: float,
    block: int,
) -> None:
    """Counts the elements of a vector in `bins` equal parts of [low, high)."""
    for value in x[block * share : (block + 1) * share]:
        if low <= value < high:
            rows[block, min(int((value - low) * scale), bins - 1)] += 1
    for slot in range(bins):
        tl.atomic_add(counts, slot, rows[block, slot])


def main(device: str = "cpu") -> None:
    x = np.random.default_rng(0).standard_normal(5000)
    for count in tl.jit(histogram, device=device)(x, -3.0, 3.0, 12):
        print(f"{count:>5} {'#' * (count // 20)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
