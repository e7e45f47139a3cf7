"""The machine code of the convolution's inner loops."""

import platform
import re

import llvmlite.binding as llvm
import pytest

from thunkline.jit_kernels.compiler import compiling
from thunkline.jit_kernels.cpu import panel_sums
from thunkline.jit_kernels.layouts.arguments import ROUND
from thunkline.jit_kernels.layouts.host import host


@pytest.mark.vector_width
@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.skipif(host().vector_bytes < 64, reason="the tiles are those for AVX-512")
@pytest.mark.parametrize("vectors", [3, 4])
def test_the_sums_of_the_largest_tile_stay_in_their_registers(vectors, monkeypatch):
    """One more live address makes LLVM spill them, which halves the speed."""
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    assembly = compiling.object_code(panel_sums.panel_sums("float32", vectors), "f").code
    sums = vectors * host().window_rows(vectors)
    loops = [x for x in re.split(r"\n\.LBB", assembly) if x.count("vfmadd") in (sums, sums * ROUND)]
    assert len(loops) == 2
    assert not any(re.search(r"%zmm\d+.*%rsp|%rsp.*%zmm|vmovaps\s+%zmm\d+, %zmm", x) for x in loops)
