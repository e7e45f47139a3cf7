"""The narrower vector widths, which `NUMBA_CPU_NAME` selects."""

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


@pytest.mark.skipif(host().architecture != "x86_64", reason="these CPUs are x86")
@pytest.mark.parametrize(
    ("cpu", "vector_bytes"), [pytest.param("haswell", 32, marks=pytest.mark.slow), ("nehalem", 16)]
)
def test_kernels_are_right_at_each_width(cpu, vector_bytes):
    if vector_bytes >= host().vector_bytes:
        pytest.skip(f"{cpu} has no narrower vectors than this CPU, on which the other tests run")
    script = SCRIPT.format(tests=str(Path(__file__).parents[2]))
    assert run_python(script, NUMBA_CPU_NAME=cpu) == str(vector_bytes)


QUANTIZED = """
    import sys
    sys.path.insert(0, {tests!r})
    from support.narrow_weights import check_blocks, check_bytes, check_halves, check_table

    for levels in [-128, 127], [-64, 64]:
        check_bytes(levels, depth=70, columns=45)
    check_blocks(bits=4, block=32, rounds=True)
    check_blocks(bits=8, block=16, rounds=True)
    check_blocks(bits=4, block=32, rounds=False)
    check_halves("float16")
    check_table()
"""


@pytest.mark.skipif(host().architecture != "x86_64", reason="these CPUs are x86")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
@pytest.mark.slow
def test_narrow_weights_are_right_without_vnni(cpu):
    if cpu == "haswell" and host().vector_bytes < 32:
        pytest.skip(f"this CPU cannot run code for {cpu}")
    run_python(QUANTIZED.format(tests=str(Path(__file__).parents[2])), NUMBA_CPU_NAME=cpu)


def test_neon_has_four_lanes_and_room_for_the_tall_tile():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    neon = Host("aarch64-unknown-linux-gnu", "neoverse-n1", "")
    assert (neon.lanes, neon.tile_rows) == (4, 8)


@pytest.mark.parametrize(
    ("cpu", "vector_bytes", "byte_products"),
    [
        ("x86-64", 16, "PLAIN"),
        ("nehalem", 16, "PAIRS"),
        ("sandybridge", 32, "PLAIN"),
        ("haswell", 32, "PAIRS"),
        ("alderlake", 32, "VNNI"),
        ("znver4", 64, "VNNI"),
        ("x86-64-v4", 64, "PAIRS"),
        ("sapphirerapids", 64, "VNNI"),
        ("cortex-a72", 16, "PLAIN"),
        ("neoverse-n1", 16, "SIGNED_DOT"),
        ("neoverse-v1", 16, "MIXED_DOT"),
    ],
)
def test_a_name_implies_its_instructions(cpu, vector_bytes, byte_products):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = "aarch64" if cpu.startswith(("cortex", "neoverse")) else "x86_64"
    named = Host(f"{family}-unknown-linux-gnu", cpu, "")
    assert (named.vector_bytes, named.byte_products.name) == (vector_bytes, byte_products)
    assert named.permutes_bytes == (cpu in ("znver4", "sapphirerapids"))
