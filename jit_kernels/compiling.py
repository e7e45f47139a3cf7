"""How the project's functions are compiled, and how an entry point becomes object code."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from .host import host

# The engine's code divides only by what it knows is not zero, and owns no memory.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False}


def njit(function: Callable[..., Any]) -> Any:
    """A function for other compiled code. Without wrappers for Python it compiles faster."""
    dispatcher = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    # Numba would compile it again for each call that passes a different constant.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: template(
        tuple(map(types.unliteral, args)), kws
    )
    return dispatcher


def entry_point(function: Callable[..., Any]) -> Any:
    """A C function that takes and returns 64-bit integers."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, **_OPTIONS)(function)


def object_code(compiled: Any, symbol: str) -> tuple[bytes, list[str]] | None:
    """Code that exports only `symbol`, and the names that it needs from the process.

    None if the code holds addresses or Python objects, which are valid in this process alone.
    """
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = symbol
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = llvm.Linkage.internal
    machine = host().machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    values = [*module.functions, *module.global_variables]
    if any(re.match(r"numba\.dynamic\.globals|_ZN08NumbaEnv", value.name) for value in values):
        return None
    needed = [v.name for v in values if v.is_declaration and not v.name.startswith("llvm.")]
    return machine.emit_object(module), needed


def register_numba_symbols() -> None:
    """Tells LLVM the addresses of Numba's C helpers, which users' kernels may call."""
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    rtsys.initialize(cpu_target.target_context)
