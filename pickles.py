"""Pickles of executables, kernels and host tasks. Stored ones name `rebuild`, so it never moves.

A pickle holds the public call that made its object, and opening it makes that call again. So it
depends on nothing that a release may change. Format 1 did; `engine/pickling.py` migrates it.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .errors import UnsupportedError

FORMAT = 2
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
#: The `block_size` of a pickled `load` that has none. A pickle always opens, so if its model needs
#: a size and nothing tells it, the calls are refused instead.
AS_PICKLED: Any = object()


class PublicCall(NamedTuple):
    """A call of a public function, such as `tl.jit`, which is given by its name."""

    function: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def make(self) -> Any:
        return public(self.function)(*self.args, **self.kwargs)

    def reduction(self) -> tuple[Any, ...]:
        """Returns the `__reduce__` value that makes this call when the pickle is opened.

        Functions are stored by value, so any pickler can send a lambda.
        """
        import cloudpickle

        from .base.arrays import is_constant

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, item: Any) -> Any:
                # Numba would send the intrinsic's source.
                if type(item).__module__ == "numba.core.extending" and item is public("atomic_add"):
                    return public, ("atomic_add",)
                if is_constant(item):
                    return public("constant"), (item.copy(),)
                return super().reducer_override(item)

        Pickler(payload := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(tuple(self))
        return rebuild, (FORMAT, PYTHON, payload.getvalue())


class TorchCall(NamedTuple):
    """How a model from PyTorch is called. Pickles name it, so it never moves.

    In both structures, `torch.Tensor` or a number's type stands for what the graph takes or gives.
    """

    #: A tuple and a dict.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    result: Any
    #: Takes the leaves of the arguments, and asserts that the export allows their sizes.
    guards: Callable[..., None] | None


def public(name: str) -> Any:
    """Returns `thunkline.<name>`. Stored pickles name this function."""
    return getattr(sys.modules[__name__.partition(".")[0]], name)


def rebuild(format_: int, python: str, payload: bytes) -> Any:
    """Opens a stored executable, kernel or host task, by making its public call again."""
    if format_ > FORMAT:
        raise UnsupportedError(
            f"expected a pickle of format {FORMAT} or earlier, got format {format_}; "
            "upgrade thunkline"
        )
    require_python(python)
    call = PublicCall(*pickle.loads(payload))
    if call.function == "load":
        call = call._replace(kwargs={"block_size": AS_PICKLED, **call.kwargs})
    return call.make()


def require_python(version: str) -> None:
    """Raises unless a pickle is of this Python: it holds bytecode, which another would misread."""
    if version != PYTHON:
        raise UnsupportedError(
            f"expected a pickle of Python {PYTHON}, got one of Python {version}; "
            f"open it with Python {version}, or make it again with this one"
        )
