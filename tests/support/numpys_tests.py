"""A plugin that runs NumPy's own tests with each NumPy function that they call under `tl.jit`.

    pytest -p support.numpys_tests --pyargs numpy.lib.tests.test_function_base

It prints, as JSON on the last line, which tests call such a function and which of those fail.
"""

import functools
import json
import types
import warnings

import numpy as np
import pytest

import thunkline as tl

MODULES = "numpy.lib.tests.test_function_base", "numpy.lib.tests.test_shape_base"
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, type(np.sum)

_calling, _failing, _current = set(), set(), [None]


def _is_numpys(name, item):
    return isinstance(item, _FUNCTIONS) and item is getattr(np, name, None)


def _compiled(function):
    executable = tl.jit(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        _calling.add(_current[0])
        return executable(*args, **kwargs)

    return call


class _NumPy(types.ModuleType):
    def __getattr__(self, name):
        item = getattr(np, name)
        return vars(self).setdefault(name, _compiled(item) if _is_numpys(name, item) else item)


@pytest.fixture(autouse=True)
def _under_jit(request, monkeypatch):
    """Each test has executables of its own, so that none has stopped tracing."""
    _current[0] = request.node.nodeid.partition("[")[0]
    monkeypatch.setattr(request.module, "np", _NumPy("numpy"))
    for name, item in list(vars(request.module).items()):
        if _is_numpys(name, item):
            monkeypatch.setattr(request.module, name, _compiled(item))
    # A test that records warnings would count that of a function which stays in Python.
    explicit = warnings.warn_explicit
    monkeypatch.setattr(
        warnings,
        "warn_explicit",
        lambda message, kind, *rest, **more: (
            kind is tl.errors.PythonTaskWarning or explicit(message, kind, *rest, **more)
        ),
    )


def pytest_runtest_logreport(report):
    if report.failed:
        _failing.add(report.nodeid.partition("[")[0])


def pytest_unconfigure():
    print(json.dumps({"calling": len(_calling), "failing": sorted(_failing & _calling)}))
