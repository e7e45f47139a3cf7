"""The loops, reductions, scans and scatters of a GPU, beside NumPy."""

import time

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, check, floats, i64, softmax, task_names
from support.devices import View, on_gpu_alone, to_device
from support.graphs import make_model, node
from thunkline.engine.cuda.driver import is_simulated

#: Long enough for a reduction or a scan in parts.
LONG = 601 if is_simulated() else 300_007


def integers(*shape, dtype=np.int64):
    return (floats(*shape) * 9).astype(np.int64).astype(dtype)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_runs_are_right_at_every_length_and_alignment(dtype):
    executable, base = tl.jit(lambda x, y: x * 3 + y), integers(2, 90, dtype=dtype)
    memory, size = to_device(base), base.itemsize
    for start, length in (0, 80), (1, 85), (3, 7), (8, 1), (2, 0):
        x = View(memory, (2, length), offset=start * size, strides=(90 * size, size))
        result = executable(x, View(memory, (length,)))
        assert_same(result.copy_to_host(), base[:, start:][:, :length] * 3 + base[0, :length])


def test_a_loop_over_several_strided_axes():
    on_gpu_alone(lambda x: x[:, ::2, 1:] * x.T[:3, :3, :3].sum() + x[0, 0, 1:], floats(3, 5, 9))
    on_gpu_alone(lambda x, y: x.transpose(2, 0, 1) - y, floats(3, 5, 4), floats(4, 1, 5))


REDUCTIONS = {
    "all": lambda x: (x.sum(), x.max(), x.mean(), (x > 5).any()),
    "rows": lambda x: (x.sum(1), x.min(1), x.var(1), softmax(x)),
    "columns": lambda x: (x.sum(0), x.max(0), x.var(0), softmax(x, 0)),
    "positions": lambda x: (x.argmax(), x.argmin(0), (x * 9).astype(np.int8).sum(1)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_every_aspect(name, forbid_compiling):
    executable = on_gpu_alone(REDUCTIONS[name], floats(5, 7), tolerance=1e-5)
    forbid_compiling()
    for shape in (2, LONG), (LONG, 2), (1, 1), (9, 18):
        x = floats(*shape, dtype=np.float32)
        check(REDUCTIONS[name], x, executable=executable, tolerance=1e-3)


def test_reductions_over_axes_that_lie_apart_and_over_nothing():
    on_gpu_alone(lambda x: (x.sum((0, 2)), x.max(1), x[:, ::2].prod(2)), floats(9, 3, 11))
    on_gpu_alone(lambda x: (x.sum(), x.sum(0), x.sum(1)), floats(0, 5))


@pytest.mark.parametrize("axis", [None, 0])
def test_a_long_reduction_uses_many_blocks(axis):
    report = tl.jit(lambda x: x.sum(axis), device="cuda").explain(floats(LONG, 2))
    assert {task.name: task.blocks for task in report.tasks}["total parts"] > 1


def test_softmax_of_large_scaled_numbers_has_no_nan():
    on_gpu_alone(lambda x: softmax(x * np.float32(0.3)), floats(3, 9) * np.float32(1e30))


@pytest.mark.parametrize("dtype", ["f4", "i8", "f2"])
def test_running_totals(dtype, forbid_compiling):
    def totals(x):
        return np.cumsum(x, 0), np.cumsum(x, 1), np.maximum.accumulate(x, 1), np.cumprod(x > -7, 0)

    executable = on_gpu_alone(totals, integers(5, 7, dtype=dtype))
    forbid_compiling()
    for shape in (2, LONG), (LONG, 2), (0, 3):
        check(totals, integers(*shape, dtype=dtype), executable=executable)


@pytest.mark.parametrize(("exclusive", "reverse"), [(1, 0), (0, 1), (1, 1)])
def test_exclusive_and_reversed_sums(exclusive, reverse):
    nodes = [node("CumSum", "x axis", "y", exclusive=exclusive, reverse=reverse)]
    x = integers(LONG)
    model = make_model(nodes, {"x": x}, "y", {"axis": 0})
    assert_same(tl.load(model, device="cuda")(x), tl.load(model)(x))


@pytest.mark.parametrize("dtype", ["f4", "i8", "i1", "f2"])
def test_scatters_with_repeated_indices(dtype):
    def scattered(x, indices, rows):
        assigned, added, highest = x.copy(), x.copy(), x.copy()
        assigned[indices] = rows
        np.add.at(added, indices, rows)
        np.maximum.at(highest, indices, rows)
        x[:, indices % 3] = 7
        return assigned, added, highest

    x, rows = integers(6, 3, dtype=dtype), integers(40, 3, dtype=dtype)
    on_gpu_alone(scattered, x, integers(40) % 11 - 5, rows)


def test_a_scatter_with_a_bad_index_writes_nothing():
    def assign(x, indices):
        x[indices] = 1

    executable, x = tl.jit(assign), to_device(np.zeros(5))
    executable(x, i64([0, 5, 2]))
    with pytest.raises(tl.ThunklineError, match="index 5 is out of range"):
        executable.synchronize()
    assert not x.copy_to_host().any()


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_arithmetic(dtype):
    def function(x, y):
        return x * y - x / y + 1j, abs(x) ** 2, np.exp(1j * x.real) * y.conj(), x**3, x == y

    x, y = ((floats(4, 5, seed=n) + 1j * floats(4, 5, seed=n + 2)).astype(dtype) for n in (0, 1))
    on_gpu_alone(function, x, y)


def test_complex_arithmetic_on_zeros_infinities_and_nans():
    parts = [0.0, -2.0, 710.0, 1e308, np.inf, -np.inf, np.nan]
    x = np.array([complex(a, b) for a in parts for b in parts if b != 1e308])

    def function(x):
        results = np.exp(x), x / 0j, (1 + 2j) / x
        return [(z.real, z.imag) for z in results], abs(x), np.isfinite(x), np.isnan(x)

    on_gpu_alone(function, x, tolerance=1e-12)


def test_float16_rounds_as_numpy_does():
    def function(x, y):
        return (x * y + x) / 3 - y, x.astype(np.float64).astype(np.float16), x.max(1)

    x, y = floats(3, 21, dtype=np.float16), floats(21, dtype=np.float16)
    on_gpu_alone(function, x, y, tolerance=1e-9)
    on_gpu_alone(lambda x: (x.sum(1), x.mean(), np.exp(x), softmax(x)), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_model_in_16_bits_stays_on_the_device(dtype):
    nodes = [
        node("Gemm", "x w b", "h"),
        node("Gelu", "h", "g"),
        node("LayerNormalization", "g b", "n"),
        node("MatMul", "n w", "s"),
        node("Softmax", "s", "y"),
    ]
    x, w, b = floats(3, 6, dtype=dtype), floats(6, 6, dtype=dtype), floats(6, dtype=dtype)
    model = make_model(nodes, {"x": x}, "y", {"w": w, "b": b})
    executable = tl.load(model, device="cuda")
    result, expected = executable(to_device(x)).copy_to_host(), tl.load(model)(x)
    assert result.dtype == dtype
    assert_same(result.astype("f4"), expected.astype("f4"), 8 * ml_dtypes.finfo(dtype).eps)
    tasks = executable.explain(to_device(x)).tasks
    assert all(task.stream != "cpu" for task in tasks)
    products = [task for task in tasks if "cuBLASLt" in task.name]
    assert [x.type.partition("[")[0] for task in products for x in task.reads[:2]] == [
        np.dtype(dtype).name
    ] * 4


def test_a_time_stepping_program_never_returns_to_the_host():
    def sweep(u, steps):
        for _ in range(steps):
            u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
            u[0] = np.roll(u[1], 1)

    executable, expected = tl.jit(sweep), floats(6, 37)
    u = to_device(expected)
    executable(u, 5)
    sweep(expected, 5)
    assert_same(u.copy_to_host(), expected)
    names = task_names(executable, u, 5)
    assert not any("load" in name or "waits" in name for name in names)


class SlowSize:
    """Lets the other threads run while one makes a shared array."""

    def __index__(self):
        time.sleep(0.01)
        return 4


@pytest.mark.simulator
@pytest.mark.numba_device
def test_simulated_threads_that_ask_at_once_get_one_shared_array():
    @tl.kernel(outputs=lambda x: tl.like(x), launch=lambda x: (1, 4))
    @cuda.jit
    def reverse(x, out):
        slots, i = cuda.shared.array((SlowSize(),), np.int64), cuda.threadIdx.x
        slots[i] = x[i]
        cuda.syncthreads()
        out[i] = slots[3 - i]

    assert reverse(i64([11, 22, 33, 44])).tolist() == [44, 33, 22, 11]
