"""The exception classes. Each message says where, what was expected and what came."""

import functools
from typing import Any, TypeVar

_E = TypeVar("_E", bound="ThunklineError")


class ThunklineError(Exception):
    """The base class of every error that Thunkline raises.

    The error of a compiled function is also of the type that plain Python raises there, so existing
    handlers keep working. The executable stays usable. The subclasses are in `thunkline.errors`.

    Examples
    --------
    >>> try:
    ...     tl.desc(3, "no such dtype")
    ... except tl.ThunklineError as error:
    ...     print(type(error).__name__)
    InputError
    """


class InputError(ThunklineError):
    """An argument has the wrong name, dtype, rank, size or value."""


class ModelError(ThunklineError):
    """A model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(ThunklineError):
    """The request is valid, but Thunkline has no kernel or device for it."""


class TraceError(ThunklineError):
    """Code that must be native, under `strict=True` or `tl.grad`, does what only Python can."""


class KernelError(ThunklineError):
    """A kernel failed to compile or raised. The original exception is the `__cause__`."""


class NotFiniteError(ThunklineError):
    """With `check_finite=True`, a task produced NaN or infinity."""


class MismatchError(ThunklineError, AssertionError):
    """`Executable.check` found that the compiled function and the plain one disagree."""


class OutOfMemoryError(ThunklineError):
    """A call needs more memory than the system or `memory_limit` gives."""


class InternalError(ThunklineError):
    """Thunkline broke one of its own invariants. This is a bug in Thunkline."""


class DeviceError(ThunklineError):
    """A GPU is missing, or its driver reported a failure."""


class PythonTaskWarning(UserWarning):
    """Numerical work or a loop of a function under `tl.jit` runs in Python."""


def also(error: type[_E], kind: type[BaseException]) -> type[_E]:
    """Returns a subclass of both `error` and `kind`, which is what plain Python would raise."""
    bases: Any = error, kind
    return _combined(*bases)


@functools.cache
def _combined(error: Any, kind: Any) -> Any:
    members = {
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__module__": __name__,
        "__reduce__": lambda self: (_remade, (error, kind, *self.args)),
    }
    try:
        return type(error.__name__, (error, kind), members)
    except TypeError:
        return error


def _remade(error: type[ThunklineError], kind: type[BaseException], message: str) -> ThunklineError:
    return also(error, kind)(message)
