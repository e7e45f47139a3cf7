"""The compile phase: from a variant's graph to its plan."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, UnsupportedError
from ..graph.passes import rewrite_graph
from . import cpu, routines  # noqa: F401  (Importing a device registers its kernels.)
from .frames import RUNTIME_ROUTINES
from .frontends import Variant
from .launching import evaluate_constant
from .lowering import Constants, Target
from .plan import Plan
from .scheduler import schedule
from .workers import MOST_THREADS


@dataclass(frozen=True)
class Options:
    device: str | None = None
    threads: int | None = None
    optimize: bool = True
    memory_limit: int | None = None
    debug: bool = False

    @staticmethod
    def parse(given: dict[str, Any]) -> Options:
        if unknown := given.keys() - Options.__annotations__.keys():
            raise InputError(
                f"options: expected some of {list(Options.__annotations__)}, got {sorted(unknown)}"
            )
        options = Options(**given)
        if str(options.device).partition(":")[0] == "cuda":
            raise UnsupportedError(f"device={options.device!r}: this version runs on the CPU only")
        if options.device not in (None, "cpu"):
            raise InputError(f'device=: expected "cpu", "cuda" or "cuda:N", got {options.device!r}')
        for name, low, high in ("threads", 1, MOST_THREADS), ("memory_limit", 0, 2**63 - 1):
            value = getattr(options, name)
            if value is not None and not (hasattr(value, "__index__") and low <= value <= high):
                raise InputError(
                    f"{name}=: expected an integer from {low} to {high}, got {value!r}"
                )
        return options


def compile_variant(family: Any, variant: Variant, options: Options, constants: Constants) -> Plan:
    graph, target = variant.graph, Target("cpu", options.debug, constants)
    rewrite_graph(
        graph,
        functools.partial(evaluate_constant, target=target),
        optimize=options.optimize,
        verified=options.debug or bool(os.environ.get("THUNKLINE_VERIFY")),
    )
    tasks = schedule(graph, variant.output_names, target)
    words = (word for task in tasks.tasks for word in (task.routine, *task.arguments))
    routines.load(
        [*(word for word in words if isinstance(word, routines.Routine)), *RUNTIME_ROUTINES]
    )
    return Plan(family, graph.shapes, tasks, variant.result)
