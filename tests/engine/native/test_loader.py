"""Linking and unloading machine code."""

import pytest

from support import run_python
from thunkline.engine.native import loader, routines
from thunkline.engine.native.ffi import native


@pytest.mark.linux
def test_code_links_in_an_address_space_whose_holes_lie_far_apart():
    script = """
        import mmap
        import numba, numpy as np, thunkline as tl

        def reserve(size):
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0)

        def scatter():
            "Fills the small holes, but for single pages that are 3 GiB apart."
            holes = []
            for _ in range(3):
                held.extend(reserve(mmap.PAGESIZE) for _ in range(3000))
                holes.append(held.pop())
                held.append(reserve(3 << 30))

        held, x = [], np.ones(5)
        for function in np.negative, np.tanh, np.exp:
            scatter()
            assert np.allclose(tl.jit(lambda x: function(x))(x), function(x))
        scatter()  # Numba's own engine links the kernels that hold addresses.
        print(numba.cfunc("f8(f8)")(lambda x: np.floor(x * 2.5)).ctypes(3))
    """
    assert run_python(script) == "7.0"


def test_generated_code_is_unloaded_once_nothing_uses_it(monkeypatch):
    def constant(number):
        return native(routines.generated("constant", f"def kernel(a, b, c): return {number}"))

    monkeypatch.setattr(loader, "_MOST_UNUSED", 2)
    monkeypatch.setattr(routines, "_LINKS_PER_LINKER", 3)
    kept, keys = constant(7000), []
    for number in range(7001, 7010):
        function = constant(number)
        assert function(0, 0, 0) == number
        keys.append(function.routine.key)
    assert [key in loader._loaded for key in keys] == [False] * 5 + [True] * 4
    assert (kept(0, 0, 0), constant(7001)(0, 0, 0)) == (7000, 7001)
