"""Dumps, the search for NaN, and debug mode."""

import numpy as np
import pytest
from numba import cuda
from numpy.lib.stride_tricks import as_strided

import thunkline as tl
from support import assert_same, f32, floats, task_names
from support.graphs import make_model, node
from thunkline.errors import InputError, KernelError, NotFiniteError

X = floats(3, 4)
DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])


def dumped(folder):
    return {path.name: np.load(path) for path in sorted(folder.iterdir())}


@DEVICES
def test_a_dump_has_the_inputs_and_outputs_of_chosen_tasks(device, tmp_path):
    def function(x):
        return np.exp(np.tanh(x).T[::-1] @ x)

    settings = {"device": device, "optimize": False, "dump": tmp_path / "a b"}
    assert_same(tl.jit(function, dump_only=["MatMul", "exp"], **settings)(X), function(X))
    files, left = dumped(tmp_path / "a b"), np.tanh(X).T[::-1]
    assert [(name[:10], name.split(".")[1]) for name in files] == [
        ("000000_Mat", "input0"),
        ("000000_Mat", "input1"),
        ("000000_Mat", "output0"),
        ("000001_exp", "input0"),
        ("000001_exp", "output0"),
    ]
    assert_same(list(files.values()), [left, X, left @ X, left @ X, function(X)])


def test_a_dump_overwrites_nothing_and_stays_in_its_folder(tmp_path):
    relu = node("Relu", "x", "y", name="../../outside")
    for _ in range(2):
        tl.load(make_model([relu], {"x": X}, "y"), dump=tmp_path / "in" / "side")(X)
    paths = sorted(tmp_path.rglob("*output0.npy"))
    assert [(path.parent.name, path.name[:6]) for path in paths] == [
        ("side", "000000"),
        ("side", "000001"),
    ]


def test_a_dump_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        tl.jit(np.negative, dump=tmp_path / "file")
    with pytest.raises(InputError, match="dump=: expected the path of a folder"):
        tl.jit(np.negative, dump_only="exp")


def test_watching_costs_no_task_when_off():
    assert task_names(lambda x: -x, X) == ["negative"]
    assert task_names(lambda x: -x, X, check_finite=True) == ["negative", "check finite"]


@DEVICES
def test_a_call_stops_at_the_first_task_that_is_not_finite(device):
    def function(x, n):
        return tl.repeat(n, lambda s: np.log(s), x) * 2

    executable = tl.jit(function, check_finite=True, device=device)
    with pytest.raises(
        NotFiniteError, match=r"log at .*produced -inf at \[1\] of output 0, float32"
    ):
        executable(f32([9, 1, 9]), 3)
    with pytest.raises(NotFiniteError, match=r"produced nan at \[0\]"):
        executable(f32([2, 9]), 3)
    assert_same(executable(f32([9]), 2), np.log(np.log(f32([9]))) * 2)


def test_what_a_kernel_need_not_write_is_not_searched():
    @tl.kernel(outputs=lambda x: tl.desc(tl.at_most(9), x.dtype), workspace=tl.like)
    def first(x, out, scratch):
        scratch[:], out[0] = np.inf, x[0, 0]
        return 1

    assert_same(tl.jit(lambda x: first(x), check_finite=True, debug=True)(X), X[0, :1])


@tl.kernel(outputs=lambda x, index: tl.like(x))
def write_unchecked(x, index, out):
    out[:] = x
    as_strided(out, (2,), (index * out.itemsize,))[1] = 1


@pytest.mark.parametrize(("index", "side"), [(4, "past the end"), (-2, "before the start")])
def test_guard_bytes_name_a_kernel_that_writes_outside_its_output(index, side):
    executable = tl.jit(lambda x, index: write_unchecked(x, index) + 1, debug=True)
    with pytest.raises(
        KernelError, match=f"kernel write_unchecked at .* wrote {side} of its output"
    ):
        executable(X[0], index)
    assert executable(X[0], 3)[3] == 2


@pytest.mark.simulator
def test_guard_bytes_work_on_a_gpu():
    @tl.kernel(outputs=tl.like, launch=lambda x: (1, 1))
    @cuda.jit
    def overrun(x, out):
        as_strided(out._ary, (out.size + 1,))[:] = 0

    with pytest.raises(KernelError, match=r"kernel overrun at .* wrote past the end"):
        tl.jit(lambda x: overrun(x), debug=True)(X[0])


def test_debug_mode_checks_indices_and_poisons_what_is_not_written():
    @tl.kernel(outputs=lambda x, index: tl.like(x))
    def write(x, index, out):
        out[index] = 0

    executable = tl.jit(lambda x, index: write(x, index), debug=True)
    assert_same(executable(X[0], 1), f32([np.nan, 0, np.nan, np.nan]))
    with pytest.raises(KernelError, match=r"kernel write at .* raised IndexError"):
        executable(X[0], 4)
