"""Every kernel links into a cubin, with no GPU, and fits its launch and the argument table."""

import json
from pathlib import Path

import pytest

from support import run_python
from thunkline.jit_kernels.layouts.nvidia import MOST_SHARED_BYTES

pytest.importorskip("numba_cuda")

REGISTERS_OF_A_BLOCK, REGISTER_GRANULE = 64 << 10, 8


def offline(call):
    script = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from support import offline
        offline.{call}
    """
    return run_python(script, NUMBA_ENABLE_CUDASIM=0, timeout=280)


def compiled(group):
    kernels = json.loads(offline(f"compile_all({group!r})"))
    for kernel in kernels:
        assert kernel["parameter_bytes"] == kernel["table_bytes"], kernel["name"]
        for use in kernel["uses"]:
            registers = -(-use["registers"] // REGISTER_GRANULE) * REGISTER_GRANULE
            assert 0 < registers * kernel["threads"] <= REGISTERS_OF_A_BLOCK, kernel["name"]
            assert use["shared"] <= MOST_SHARED_BYTES, kernel["name"]
    return {kernel["name"]: kernel for kernel in kernels}


def test_the_built_in_kernels():
    kernels = compiled("built_in")
    assert {"gather", "Iota", "scan", "claim", "scatter_atomically", "attention"} <= kernels.keys()
    for name in "copy", "ranges", "multiply + add", "LayerNorm", "Softmax":
        assert kernels[name]["wide"] == ["ld", "st"], name
    assert "ld" in kernels["reduce_add"]["wide"]


@pytest.mark.slow
def test_every_elementwise_function():
    assert any("gelu" in name for name in compiled("functions"))


def test_users_kernels_with_float16_and_a_bound_on_registers():
    kernels = compiled("users")
    assert {"kernel scale", "kernel positives"} <= kernels.keys()
    assert all(use["registers"] <= 24 for use in kernels["kernel halves"]["uses"])


def test_an_unresolved_symbol_is_named():
    with pytest.raises(AssertionError, match=r"(?i)undefined reference to 'absent'"):
        offline("link_without_a_function()")
