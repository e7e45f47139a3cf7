"""The narrower vector widths, which `NUMBA_CPU_NAME` selects."""

import platform
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from support import run_python
from thunkline.jit_kernels.layouts.host import Host, host

SCRIPT = """
    import sys
    sys.path.insert(0, {tests!r})
    import numpy as np, thunkline as tl
    from support import check, floats, softmax
    from thunkline.jit_kernels.layouts.host import host

    weights = floats(37, 53)

    def everything(x, small):
        y = np.tanh(x @ weights + 1) * 0.5
        z = softmax(y @ y.T + x[:, :1].T) @ y
        loops = softmax(y, 0), np.log(np.exp(y)).max(1), small[::2] + small[1::2]
        loops += np.sin(x) + np.abs(x) ** x % 900, np.searchsorted(np.sort(x[0]), x), x[:, 0] @ x
        return z, x.T @ x, x @ x[0], small.reshape(-1, 2) @ np.int8([[3], [-99]]), *loops

    executable = None
    for rows in 1, 3, 13, 70:
        arguments = floats(rows, 37), np.arange(2 * rows, dtype=np.int8)
        executable = check(everything, *arguments, tolerance=1e-4, executable=executable)
    print(host().vector_bytes)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these CPUs are x86")
@pytest.mark.parametrize(("cpu", "vector_bytes"), [("haswell", 32), ("nehalem", 16)])
def test_kernels_are_right_at_each_width(cpu, vector_bytes):
    if vector_bytes > host().vector_bytes:
        pytest.skip(f"this CPU cannot run code for {cpu}")
    script = SCRIPT.format(tests=str(Path(__file__).parents[2]))
    assert run_python(script, NUMBA_CPU_NAME=cpu) == str(vector_bytes)


def test_neon_has_four_lanes_and_room_for_the_tall_tile():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    neon = Host("aarch64-unknown-linux-gnu", "neoverse-n1", "")
    assert (neon.lanes, neon.tile_rows) == (4, 8)
    assert not neon.multiplies_pairs


@pytest.mark.parametrize(
    ("cpu", "vector_bytes", "multiplies_pairs"),
    [
        ("x86-64", 16, True),
        ("sandybridge", 32, False),
        ("haswell", 32, True),
        ("znver4", 64, True),
        ("x86-64-v4", 64, True),
        ("sapphirerapids", 64, True),
    ],
)
def test_a_name_implies_its_instructions(cpu, vector_bytes, multiplies_pairs):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    named = Host("x86_64-unknown-linux-gnu", cpu, "")
    assert (named.vector_bytes, named.multiplies_pairs) == (vector_bytes, multiplies_pairs)
