"""The choice of kernels that come with the package. `test_shipping.py` runs them."""

import pytest

from thunkline.engine.native import prebuilt
from thunkline.jit_kernels.layouts.host import Host

V3 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+xsave"
V4 = f"{V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"


@pytest.mark.parametrize(
    ("architecture", "cpu", "features", "is_named", "level"),
    [
        ("x86_64", "znver3", f"{V3},-avx512f", False, "x86-64-v3"),
        ("x86_64", "icelake-server", V4, False, "x86-64-v4"),
        ("x86_64", "knl", f"{V3},+avx512f,-avx512vl", False, None),
        ("x86_64", "ivybridge", "+avx,-avx2", False, None),
        ("x86_64", "x86-64-v3", "", True, "x86-64-v3"),
        ("x86_64", "skylake-avx512", V3, True, None),
        ("aarch64", "neoverse-n1", "+neon", False, "generic"),
        ("arm64", "apple-m1", "", False, "generic"),
        ("x86_64", "znver3", f"{V3},-avx", False, None),
        ("riscv64", "generic", "", False, None),
    ],
)
def test_a_cpu_gets_only_kernels_with_its_own_vectors(
    monkeypatch, architecture, cpu, features, is_named, level
):
    monkeypatch.setattr(prebuilt, "host", lambda: Host(f"{architecture}-linux", cpu, features))
    monkeypatch.setattr(prebuilt.os, "environ", {"NUMBA_CPU_NAME": cpu} if is_named else {})
    assert prebuilt.host_level.__wrapped__() == level
