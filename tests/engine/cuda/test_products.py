"""Matrix products, by cuBLASLt and by the engine's own kernel, and attention."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, softmax, task_names
from support.devices import View, on_gpu_alone, to_device
from thunkline.engine.cuda import blas, products
from thunkline.engine.cuda.driver import driver, is_simulated

# Too large to be inlined, where the library could not reach them.
X, W, B = floats(5, 7), floats(7, 40), floats(40)
SIDE = 9 if is_simulated() else 203


def kernels(executable, *arguments):
    tasks = executable.explain(*arguments).tasks
    return [task.name for task in tasks if task.stream.endswith("compute") and task.reads]


@pytest.fixture(params=["library", "own kernel"])
def has_library(request, monkeypatch):
    if request.param == "own kernel":
        monkeypatch.setattr(products, "blas_on", lambda gpu: None)
    return request.param == "library"


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_products_of_every_layout(has_library, dtype):
    def function(a, b, c):
        batched = c @ b, c @ c.mT, c[:, None] @ c.mT[None], c[::-1] @ b
        return a @ b, b.T @ a.T, a[::2, 1:] @ b[1:, ::2], a[0] @ b, a @ b[:, 0], batched

    shapes = (SIDE + 1, SIDE), (SIDE, 5), (2, 3, SIDE)
    arguments = [floats(*shape, dtype=dtype) for shape in shapes]
    executable = on_gpu_alone(function, *arguments, tolerance=2e-2 if dtype == "f2" else 1e-4)
    assert any("cuBLASLt" in name for name in kernels(executable, *arguments)) == has_library


def test_products_that_are_empty_or_deep(has_library):
    executable = tl.jit(lambda a, b: a @ b + 1, device="cuda")
    for m, k, n in (3, 0, 4), (0, 3, 4), (1, 1, 1), (4, 70, 3):
        check(lambda a, b: a @ b + 1, floats(m, k), floats(k, n), executable=executable)


def test_a_new_address_and_a_lesser_alignment_reach_the_library():
    executable, memory = tl.jit(lambda x: np.maximum(x @ W + B, 0)), to_device(floats(200))
    for start in 0, 64, 1, 2, 0:
        x = floats(200)[start : start + 35].reshape(5, 7)
        result = executable(View(memory, (5, 7), offset=4 * start))
        assert_same(result.copy_to_host(), np.maximum(x @ W + B, 0))


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u8", "bool"])
def test_the_engines_kernel_multiplies_integers_and_takes_any_epilogue(dtype):
    a, b = ((floats(*shape) * 9).astype(int).astype(dtype) for shape in [(SIDE, 19), (19, SIDE)])
    executable = on_gpu_alone(lambda a, b: np.sqrt((a @ b) % 7, dtype="f4") * b[0], a, b)
    assert sum("MatMul" in name and "sqrt" in name for name in kernels(executable, a, b)) == 1


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_library_adds_the_bias(dtype):
    arguments = [floats(*shape, dtype=dtype) for shape in [(2, 5, 7), (7, 80), (80,)]]
    [name] = kernels(on_gpu_alone(lambda x, w, b: x @ w + b, *arguments), *arguments)
    assert "add" in name
    assert name.endswith("(cuBLASLt)")


@pytest.mark.simulator
@pytest.mark.parametrize("keeps_nan", [True, False])
def test_the_library_applies_relu_only_if_that_keeps_nan(simulator, monkeypatch, keeps_nan):
    library = blas.CublasLt(driver().gpu("cuda:0"), simulator.blas_addresses)
    monkeypatch.setattr(products, "blas_on", lambda gpu: library)
    monkeypatch.setattr(simulator.blas, "keeps_nan", keeps_nan)
    x = np.where(X > 1.5, np.nan, X)
    executable = on_gpu_alone(lambda x: np.maximum(x @ W + B, 0), x)
    assert np.isnan(executable(x)).any()
    assert len(kernels(executable, x)) == (1 if keeps_nan else 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: np.maximum(x @ w, 0) + b,
        lambda x, w, b: np.maximum(x @ w + b, 1),
        lambda x, w, b: x @ w + x[:, :1],
        lambda x, w, b: x @ w + b[:1],
        lambda x, w, b: x @ w + b[::-1],
        lambda x, w, b: (x @ w + b).astype("f8"),
        lambda x, w, b: (x @ w).astype("f2").astype("f4") + b,
        lambda x, w, b: b - x @ w,
    ],
)
def test_what_only_resembles_the_librarys_epilogue(has_library, function):
    on_gpu_alone(function, X, W, B, tolerance=1e-5)


def test_tf32_is_used_only_if_asked_for():
    x, w = floats(64, 64), floats(64, 64, seed=1)
    errors = [
        abs(tl.jit(np.matmul, device="cuda", precision=precision)(x, w) - x @ w).max()
        for precision in (None, "tf32")
    ]
    assert errors[0] < 1e-4 < errors[1] < 0.1
    with pytest.raises(tl.ThunklineError, match='expected None or "tf32"'):
        tl.jit(np.matmul, precision="low")


def test_layers_with_one_input_become_one_product():
    w, b = tl.constant(W), tl.constant(B)

    def heads(x):
        return (x @ w + b) * (x @ (2 * w) + b[::-1]), np.tanh(x @ w[:, :1] + b[:1])

    names = kernels(on_gpu_alone(heads, X), X)
    assert sum("MatMul" in name for name in names) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_attention_is_one_kernel(dtype, forbid_compiling):
    def attend(q, k, v, mask):
        return softmax(q @ k.mT / 3 + mask) @ v

    def operands(queries, keys, depth):
        shapes = (2, queries, depth), (2, keys, depth), (1, keys, depth + 2), (queries, keys)
        *matrices, mask = (floats(*shape, dtype=dtype) for shape in shapes)
        mask[:, : keys - 1] = np.where(mask[:, 1:] < 0.5, -np.inf, mask[:, 1:])
        return *matrices, mask

    executable = on_gpu_alone(attend, *operands(3, 4, 5), tolerance=1e-5)
    assert task_names(executable, *map(to_device, operands(3, 4, 5))) == ["Attention"]
    forbid_compiling()
    for sizes in (SIDE, 2 * SIDE, SIDE), (1, 1, 1):
        check(attend, *operands(*sizes), executable=executable, tolerance=1e-4)
