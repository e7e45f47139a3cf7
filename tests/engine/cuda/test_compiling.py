"""Every kernel compiles to a cubin, with no GPU, and takes the parameters that the table holds."""

import json
from pathlib import Path

import pytest

from support import run_python

pytest.importorskip("numba_cuda")


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_kernels_compile_and_match_the_argument_table(capability):
    script = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from support.offline import compile_all
        compile_all({capability})
    """
    kernels = json.loads(run_python(script, NUMBA_ENABLE_CUDASIM=0))
    assert {"copy", "ranges", "gather", "iota", "matmul", "kernel scale"} <= {
        k["name"] for k in kernels
    }
    for kernel in kernels:
        assert kernel["parameter_bytes"] == kernel["table_bytes"], kernel["name"]
        assert kernel["cubin"] == "ELF"
        assert kernel["wide"] == (kernel["name"] in ("copy", "ranges")), kernel["name"]
