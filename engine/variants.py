"""Variants and options: what is compiled, and how. The cache is asked without the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base.abi import MOST_THREADS
from ..base.device_names import device_name
from ..base.tree import Tree
from ..errors import InputError
from .devices import registry
from .plan.loading import Precondition

if TYPE_CHECKING:
    from ..graph.ir import Graph


class Variant(NamedTuple):
    """The graph that a front end makes for a call. `result` is the structure of its outputs."""

    #: To be called once, since the compiler rewrites the graph.
    make_graph: Callable[[], Graph]
    #: Gives a text that stands for the graph in every process, if there is one.
    content: Callable[[], str | None]
    result: Tree
    output_names: Sequence[str]
    #: The Python values that a trace has read.
    watches: Precondition | None = None
    #: Whether only the graph tells how many outputs there are. `make_graph` then fills
    #: `output_names`, and the result is a tuple of them all.
    is_variadic: bool = False
    #: The state of a model's random operators, which its stored plans name by key.
    streams: Mapping[Any, object] | None = None


@dataclass(frozen=True)
class Options:
    """The options of `tl.jit` and `tl.load`."""

    device: str | None = None
    threads: int | None = None
    optimize: bool = True
    memory_limit: int | None = None
    debug: bool = False
    strict: bool = False
    check_finite: bool = False
    dump: str | os.PathLike[str] | None = None
    dump_only: str | Sequence[str] = ()
    precision: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults, as keywords."""
        defaults = vars(Options())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    @staticmethod
    def parse(given: dict[str, Any]) -> Options:
        if unknown := given.keys() - Options.__annotations__.keys():
            raise InputError(
                f"options: expected some of {list(Options.__annotations__)}, got {sorted(unknown)}"
            )
        options = Options(**given)
        if options.device is not None:
            registry.device(name := device_name(options.device, "device="))
            options = replace(options, device=name)
        if options.precision not in (None, "tf32"):
            raise InputError(f'precision=: expected None or "tf32", got {options.precision!r}')
        for name, low, high in ("threads", 1, MOST_THREADS), ("memory_limit", 0, 2**63 - 1):
            value = getattr(options, name)
            if value is not None and not (hasattr(value, "__index__") and low <= value <= high):
                raise InputError(
                    f"{name}=: expected an integer from {low} to {high}, got {value!r}"
                )
        return options


def is_verified(options: Options) -> bool:
    return options.debug or bool(os.environ.get("THUNKLINE_VERIFY"))
