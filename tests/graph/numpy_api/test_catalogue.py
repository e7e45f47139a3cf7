"""Each native function agrees with NumPy over dtypes, axes, and empty and strided inputs."""

import re
import warnings
import zlib

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, catalogue, native_functions

#: For empty inputs NumPy gives uninitialised memory, nothing of use, or another rank.
NOT_WHEN_EMPTY = {
    *("np.fft.irfft(v, 7)", "np.histogram(m, r, weights=k)"),
    *("np.linalg.lstsq(m.T, v)", "np.linalg.lstsq(m, k)"),
    'np.nanquantile(g, [0.2], method="midpoint")',
}


@pytest.mark.parametrize("expression", catalogue.CASES)
def test_a_function_agrees_with_numpy(expression):
    function, names = catalogue.function_of(expression)
    # Fused loops are compiled for each case, so only a sample of the cases takes them.
    fused = catalogue.DTYPES[zlib.crc32(expression.encode()) % 24 :][:1]
    compared = 0
    for dtype in catalogue.CASES[expression]:
        executable = tl.jit(function, strict=True, optimize=dtype in fused, debug=True)
        for layout in catalogue.LAYOUTS[: -1 if expression in NOT_WHEN_EMPTY else None]:
            arguments = catalogue.operands(names, dtype, layout)
            try:
                with warnings.catch_warnings(action="ignore"):
                    expected = function(*arguments)
            except (ArithmeticError, IndexError, TypeError, ValueError):
                continue
            tolerance = {"float32": 2e-4, "uint8": 2e-3, "bool": 2e-3}.get(dtype, 1e-9)
            try:
                assert_same(executable(*arguments), expected, tolerance)
            except Exception as error:
                error.add_note(f"for {layout} {dtype}")
                raise
            compared += 1
    assert compared >= 3


def test_the_manual_lists_the_native_functions():
    listed = native_functions.PAGE.read_text().partition(native_functions.MARK)[2]
    assert listed == native_functions.table(), "run `python -m support.native_functions`"


def test_every_native_function_has_a_case():
    called = set(re.findall(r"(\w+)\(", " ".join(catalogue.CASES)))
    functions = {getattr(space, name, None) for space in (np, np.linalg, np.fft) for name in called}
    names = (name.rpartition(".")[2] for name in native_functions.names())
    lacking = {
        name for name in names if name not in called and getattr(np, name, 0) not in functions
    }
    # These write to an argument, and have their cases in `test_semantics.py`.
    assert lacking == {"copyto", "fill_diagonal", "put", "put_along_axis", "putmask"}
