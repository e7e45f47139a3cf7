"""Python callables and C functions as nodes."""

import shutil
import subprocess

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64
from thunkline.errors import InputError, KernelError

X = floats(4, 4)

SOURCE = """
#include <stdint.h>
#include <string.h>

typedef struct { void *data; const char *dtype; int64_t rank; const int64_t *shape; } tensor;

int positive_row_sums(const tensor *in, int64_t inputs, const tensor *out, int64_t outputs) {
    if (strcmp(in[0].dtype, "float32") || in[0].rank != 2) return -7;
    if (inputs != 2 || outputs != 2 || strcmp(out[0].dtype, "float64")) return 1;
    const float *x = in[0].data;
    int64_t *count = out[1].data;
    for (int64_t i = 0; i < in[0].shape[0]; i++) {
        double sum = in[1].data ? *(double *)in[1].data : 0;
        for (int64_t j = 0; j < in[0].shape[1]; j++) sum += *x++;
        if (sum > 0) ((double *)out[0].data)[(*count)++] = sum;
    }
    return 0;
}

int overrun(const tensor *in, int64_t inputs, const tensor *out, int64_t outputs) {
    memset(out[0].data, 0, out[0].shape[0] + 1);
    return 0;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("c") / "libtasks.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE.encode(), check=True
    )
    return path


def test_a_c_function_gets_shapes_and_dtypes_and_may_report_sizes(library, options, monkeypatch):
    rule = lambda x, start: tl.desc(tl.at_most(x.shape[0]), float)  # noqa: E731
    sums = tl.host_task(library, "positive_row_sums", outputs=rule)
    executable = tl.jit(lambda x, start: sums(x.T, start) * 2, **options)
    for start in None, 1.5:
        expected = np.float64(X).sum(0) + (start or 0)
        assert_same(executable(X, start), expected[expected > 0] * 2)
    with pytest.raises(KernelError, match=r"positive_row_sums at .* failed with status -7"):
        sums(X[0], None)
    sums(X, None)
    monkeypatch.setattr(tl.engine.runtime.frames.Frame, "finish", None)  # It needs no Python.
    assert sums(abs(X), None).shape == (4,)


def test_debug_mode_names_a_c_function_that_overruns(library):
    overrun = tl.host_task(library, "overrun", outputs=lambda x: tl.desc(x.size, np.uint8))
    with pytest.raises(KernelError, match=r"overrun at .* wrote past the end of its output 0"):
        tl.jit(lambda x: overrun(x), debug=True)(X)


def test_a_missing_library_or_symbol_is_named(library):
    for path, symbol in (library, "absent"), (library.with_name("absent.so"), "overrun"):
        with pytest.raises(InputError, match=f"cannot load {symbol} from .*absent"):
            tl.host_task(path, symbol)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_python_callable_runs_between_kernels(device, options):
    inverse = tl.host_task(np.linalg.inv, outputs=tl.like)
    executable = tl.jit(lambda x: inverse(x * 2) @ x, device=device, **options)
    assert_same(executable(X), np.eye(4, dtype="f4") / 2, 1e-4)


def test_one_without_outputs_runs_on_every_trip_and_may_keep_its_arguments():
    seen = []
    note = tl.host_task(lambda x, label: seen.append((label, x)))

    def body(s):
        note(s, label="trip")
        return s + 1

    tl.jit(lambda x: tl.repeat(3, body, x))(i64([0]))
    assert_same(seen, [("trip", i64([n])) for n in range(3)])


def test_sizes_may_be_known_only_from_what_it_returns():
    def rule(x, limit):
        count = tl.at_most(limit)
        return tl.desc((count, 2), x.dtype), tl.desc(count, np.int64), tl.desc((), float)

    @tl.host_task(outputs=rule)
    def pairs(x, limit):
        [places] = np.nonzero(x > 0)
        return np.stack([x[places]] * 2, 1), places, len(places) / len(x)

    assert_same(pairs(f32([1, -1, 3, 0]), 3), (f32([[1, 1], [3, 3]]), i64([0, 2]), 0.5))
    assert_same(pairs(f32([0]), 3), (np.empty((0, 2), "f4"), i64([]), 0.0))
    with pytest.raises(KernelError, match="returned a size of 2, above its bound of 1"):
        pairs(f32([1, 1]), 1)


def test_it_updates_only_what_it_declares():
    x = f32([3, 1, 2])
    with pytest.raises(KernelError, match="read-only"):
        tl.host_task(lambda a: a.sort())(x)
    tl.host_task(lambda a: a.sort(), inplace="a")(x[::-1])
    assert_same(x, f32([3, 2, 1]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[0], r"expected it to return float32\[4,4\], got float32\[4\]"),
        (lambda x: x * 1j, "got complex64"),
        (lambda x: None, "got None"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_bad_result_is_an_error(function, message):
    with pytest.raises(KernelError, match=message):
        tl.host_task(function, outputs=tl.like)(X)
