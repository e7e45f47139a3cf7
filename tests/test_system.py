"""What differs by operating system and CPU. Emulators run these too: see `docs/platforms.md`."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
import unicodedata
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, check, floats, run_python
from support.stateful_models import product
from thunkline.base import libraries, system
from thunkline.engine.native import cache
from thunkline.engine.native.ffi import native
from thunkline.engine.native.routines import Routine
from thunkline.engine.store import weights
from thunkline.jit_kernels.compiler.clock import nanoseconds
from thunkline.jit_kernels.layouts.host import host

ROOT = Path(__file__).parents[1]
#: Large enough to be mapped from the cache.
W, X = floats(256, 256), floats(3, 256)


def test_no_other_module_asks_which_system_it_is_on():
    asks = re.compile(
        r"sys\.platform|os\.name|import (platform|fcntl|mmap|msvcrt|resource)\b|CDLL\(None"
        r"|os\.(register_at_fork|get\w*uid|sched_|memfd|sysconf)|signal\.SIG[A-Z]|time\.CLOCK"
    )
    folders = "base", "engine", "graph", "jit_kernels", "ort"
    sources = [*ROOT.glob("*.py"), *(x for top in folders for x in (ROOT / top).rglob("*.py"))]
    assert [x.name for x in sources if asks.search(x.read_text("utf-8"))] == ["system.py"]


def test_compiled_code_reads_pythons_clock():
    read = native(Routine("clock", "the test's clock", lambda: lambda: nanoseconds(), False), 0)
    assert time.perf_counter_ns() <= read() <= time.perf_counter_ns()


def test_a_compiled_module_of_python_is_standard():
    assert libraries.is_standard(unicodedata.__name__)


def test_the_command_takes_any_path_and_prints_any_name(tmp_path):
    (folder := tmp_path / "mes modèles 模型").mkdir()
    model = product(W)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "结果"
    [tensor] = model.graph.initializer
    (folder / "poids é").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "poids é")
    tensor.ClearField("raw_data")
    (folder / "modèle 1.onnx").write_bytes(model.SerializeToString())
    np.save(folder / "entrée 1.npy", X)
    files = folder / "modèle 1.onnx", "-i", folder / "entrée 1.npy", "-o", folder / "ç.npz"
    assert_same(tl.load(files[0])(X), X @ W, 1e-4)
    done = subprocess.run(
        [sys.executable, "-m", "thunkline", "run", *files],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        cwd=folder,
    )
    assert done.stdout.startswith(rb"\u7ed3\u679c: float32[3,256]"), done.stderr
    with np.load(files[-1]) as saved:
        assert_same(saved["结果"], X @ W, 1e-4)


def test_a_spawned_process_runs_a_function_on_threads_and_a_model():
    function, x = tl.jit(lambda x: x * 2 + 1, threads=2, strict=True), floats(1 << 20)
    model = tl.load(product(W))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for executable, argument in (function, x), (model, X):
            expected = executable(argument)
            np.testing.assert_array_equal(pool.submit(executable, argument).result(), expected)


def test_a_weight_in_use_survives_clearing_the_cache_and_can_be_stored_again(empty_cache):
    kept = weights.keep(W)
    assert weights.entry_of(kept)
    cache.prune(0)
    system.drop_pages(kept.ctypes.data, kept.nbytes)
    assert_same((kept, weights.keep(W)), (W, W))
    del kept
    cache.prune(0)
    assert not list(empty_cache.iterdir())


@pytest.mark.windows
def test_windows_refuses_a_writer_only_while_a_weight_is_mapped(empty_cache):
    kept, [path] = weights.keep(W), cache.entries()
    with pytest.raises(PermissionError):
        path.open("r+b")
    cache.write_file(path.name, W.tobytes())  # As another process might: it gives no warning.
    assert_same(kept, W)
    del kept
    path.open("r+b").close()


@pytest.mark.windows
def test_external_data_cannot_name_a_drive(tmp_path):
    [tensor] = (model := product(W)).graph.initializer
    (data := tmp_path / "data").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, str(data))
    tensor.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tl.ThunklineError, match="expected a file in the model's folder"):
        tl.load(tmp_path / "m.onnx")


@pytest.mark.linux
def test_a_model_runs_without_what_only_linux_has(tmp_path):
    """As far as macOS can be imitated: no leases, huge pages, affinity, /proc or /sys."""
    onnx.save(product(W), tmp_path / "m.onnx")
    script = """
        import builtins, fcntl, io, mmap, os, sys, time
        import llvmlite.binding, numba, numpy as np, onnx, sysconfig

        sysconfig.get_paths()
        sys.platform, time.CLOCK_UPTIME_RAW = "darwin", time.CLOCK_MONOTONIC
        del fcntl.F_SETSIG, fcntl.F_SETLEASE, mmap.MADV_HUGEPAGE
        del os.sched_getaffinity

        def opened(path, *arguments, real=open, **options):
            hidden = str(path).startswith(("/proc/", "/sys/"))
            return real("/absent" if hidden else path, *arguments, **options)

        builtins.open = io.open = opened
        import thunkline as tl

        x, w = np.ones((2000, 256), "f4"), onnx.load("m.onnx").graph.initializer[0]
        print(np.allclose(tl.load("m.onnx")(x), x @ onnx.numpy_helper.to_array(w), atol=1e-4))
    """
    assert run_python(script, cwd=tmp_path) == "True"


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_casts_out_of_range_are_those_of_numpy_on_this_cpu(source):
    """One element at a time, since NumPy's vector loops give other results for some of these."""
    values = np.array([np.nan, np.inf, -np.inf, -1.5, 300, -7e4, 3e9, -3e9, 1e30], source)
    dtypes = "int8", "int16", "int32", "int64"
    cast = tl.jit(lambda x: [x.astype(dtype) for dtype in dtypes], strict=True)
    with np.errstate(invalid="ignore"):
        expected = [np.concatenate([x.astype(d) for x in values[:, None]]) for d in dtypes]
    assert_same(cast(values), expected)
    check(lambda x: (x.astype("uint32"), x.astype("uint64")), np.array([-1.5], source))
    check(lambda x: x.astype("uint8"), np.tile(np.array([-1.5, 300], source), 32))


@pytest.mark.skipif(host().architecture != "x86_64", reason="AVX is x86's")
@pytest.mark.parametrize("cpu", [None, "x86-64-v3"])
def test_avx_can_be_turned_off(cpu, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    script = """
        from support.cross import assembly_of
        from thunkline.engine.native import prebuilt, routines
        from thunkline.jit_kernels.layouts.host import host

        code = assembly_of(routines.built_in("cpu.quantized.product", "round_blocks"))
        print(host().vector_bytes, prebuilt.host_level(), "\\tmulps" in code, "\\tv" in code)
    """
    named = {"NUMBA_CPU_NAME": cpu} if cpu else {}
    assert (
        run_python(script, cwd=ROOT / "tests", NUMBA_ENABLE_AVX=0, **named) == "16 None True False"
    )
