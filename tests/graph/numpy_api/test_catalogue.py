"""Each native function agrees with NumPy over dtypes, axes, and empty and strided inputs."""

import warnings
import zlib

import pytest

import thunkline as tl
from support import assert_same, catalogue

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
            arguments = list(map(catalogue.operands(dtype, layout).get, names))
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
