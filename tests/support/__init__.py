"""Helpers that the tests and the benchmarks share."""

import hashlib
import linecache
import os
import subprocess
import sys
import textwrap

import numpy as np

import thunkline as tl
from thunkline.jit_kernels.layouts.host import host

# It makes the engine compile its own routines, and no kernel of a program that is then timed.
WARM_UP = """
    import numpy as np, thunkline as tl
    tl.jit(lambda x, n: tl.repeat(n, lambda y: y[::-1].copy(), x), threads=2)(np.ones(10**6), 2)
"""


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def assert_same(actual, expected, tolerance=None):
    """Equal structure, dtypes and shapes, and values equal but for rounding."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
        if expected and {*map(type, actual), *map(type, expected)} == {float}:
            actual, expected = np.array(actual), np.array(expected)  # They share a scale.
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif hasattr(expected, "toarray"):
        assert type(actual) is type(expected)
        assert_same(actual.toarray(), expected.toarray(), tolerance)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    elif (expected := np.asarray(expected)).dtype.kind in "fc":
        tolerance = tolerance or 30 * np.finfo(expected.dtype).eps
        # An element near zero may be off by a share of the largest, or of 1 if that is less.
        scale = min(float(np.abs(expected[np.isfinite(expected)]).max(initial=0)), 1)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(function, *arguments, tolerance=None, executable=None, **options):
    """Traced, `function` must give what it gives in NumPy, and change its arguments alike."""
    executable = executable or tl.jit(function, **{"strict": "device" not in options} | options)
    ours, theirs = ([a.copy() if isinstance(a, np.ndarray) else a for a in arguments] for _ in "ab")
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    assert_same(executable(*ours), expected, tolerance)
    assert_same(ours, theirs, tolerance)
    return executable


def task_names(function, *arguments, **options):
    executable = function if isinstance(function, tl.Executable) else tl.jit(function, **options)
    tasks = executable.explain(*arguments).tasks
    return [task.name for task in tasks if task.name != "copy (poison)"]


def decoding_attention(depth):
    """The task that attends for a token or two. The kernel for few queries needs whole vectors."""
    return "Attention" if depth % host().lanes else "Attention of few queries"


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


def run_python(script, *, cwd=None, stdin=False, timeout=120, **environment):
    """Runs a script in a new process, and returns what it printed."""
    script = textwrap.dedent(script)
    done = subprocess.run(
        [sys.executable, *([] if stdin else ["-c", script])],
        input=script if stdin else "",
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def defined(source, namespace=None, **names):
    """Runs `source` as a notebook would, so that its functions have source. Gives its names."""
    source = textwrap.dedent(source)
    filename = f"<cell {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {} if namespace is None else namespace
    namespace.update({"__name__": "__main__", "np": np, "tl": tl, **names})
    exec(compile(source, filename, "exec"), namespace)
    return namespace
