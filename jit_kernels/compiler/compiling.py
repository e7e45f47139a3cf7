"""How the project's functions are compiled, and how an entry point becomes object code.

Numba's own decorators optimise and assemble every helper, and again within each caller. Here
Numba only types and lowers, and LLVM runs once per entry point, which takes a third less time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, environment
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from ...base import system
from ..layouts.host import ObjectCode, host
from . import direct
from .aliases import Compiled

#: Code that boxes Python objects, as to raise an exception with a computed message, needs a Numba
#: environment. This one serves wherever that would be empty.
BLANK_ENVIRONMENT = environment.Environment({})


class _Unoptimised(codegen.JITCodeLibrary):
    """A Numba library that skips optimisation, since it is only ever linked into an entry point."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@global_compiler_lock
def _lower(
    function: Callable[..., Any], parameters: tuple[Any, ...], result: Any = None
) -> CompileResult:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    # The engine's code owns no memory and raises nothing: dividing an integer by 0 gives 0.
    flags.nrt, flags.error_model, flags.no_rewrites = False, "numpy", True
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Unoptimised(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, parameters, result, flags, {}, library)


def _call(
    context: BaseContext, builder: ir.IRBuilder, lowered: CompileResult, values: Sequence[ir.Value]
) -> ir.Value:
    return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, values)[1]


def njit(function: Callable[..., Any]) -> Compiled:
    """Makes `function` callable from compiled code only. It is lowered once for each signature."""
    lower = functools.cache(functools.partial(_lower, function))

    def typer(typing_context: Context, *arguments: types.Type) -> Any:
        parameters = tuple(map(types.unliteral, arguments))
        lowered = lower(parameters)

        def generate(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            context.add_linking_libs([lowered.library])
            return _call(context, builder, lowered, cgutils.unpack_tuple(builder, values[0]))

        return lowered.signature.return_type(types.StarArgTuple.from_types(parameters)), generate

    typer.__name__ = function.__name__
    return intrinsic(typer)


def _words(function: Callable[..., Any]) -> tuple[Any, ...]:
    """Returns the parameter types of an entry point: a C function of 64-bit integers."""
    return (types.int64,) * function.__code__.co_argcount


@global_compiler_lock
def entry_module(function: Callable[..., Any], symbol: str) -> llvm.ModuleRef:
    """Returns an LLVM module that exports `function` as `symbol`, and nothing else."""
    lowered, word = _lower(function, _words(function), types.int64), ir.IntType(64)
    wrapper = lowered.library.create_ir_module(symbol)
    entry = ir.Function(wrapper, ir.FunctionType(word, [word] * len(_words(function))), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    builder.ret(_call(lowered.target_context, builder, lowered, entry.args))
    lowered.library.add_ir_module(wrapper)
    lowered.library.finalize()

    module = lowered.library._final_module
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = llvm.Linkage.internal
    return module


def object_code(function: Callable[..., Any], symbol: str) -> ObjectCode | None:
    """Returns object code that exports `function` as `symbol`.

    Returns None if the code would hold addresses or Python objects, which are valid only in this
    process.
    """
    module, pruning = entry_module(function, symbol), llvm.create_new_module_pass_manager()
    pruning.add_global_dead_code_eliminate_pass()
    _run_once(pruning, module, _passes(host().machine()))
    environments: list[str] = []
    for value in module.global_variables:
        used = environment.lookup_environment(value.name)
        if value.name.startswith("numba.dynamic.globals") or (used and used.consts):
            return None
        if value.name.startswith("_ZN08NumbaEnv"):
            value.name, value.linkage = f"{symbol}_{len(environments)}", llvm.Linkage.external
            environments.append(value.name)
    return _assembled(module, environments)


def generated_code(source: str, symbol: str) -> ObjectCode:
    """Returns object code that exports the function of generated `source` as `symbol`."""
    module = llvm.parse_assembly(str(direct.translate(source, symbol, host().triple)))
    return _assembled(module, [])


def _passes(machine: llvm.TargetMachine) -> llvm.PassBuilder:
    # The kernels are vectorised explicitly, so LLVM's vectorisers and unroller are off.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    return llvm.create_pass_builder(machine, tuning)


def _run_once(
    manager: llvm.ModulePassManager, module: llvm.ModuleRef, passes: llvm.PassBuilder
) -> None:
    """Runs a pass manager and frees it. llvmlite never does, which loses 100 KB for each kernel."""
    manager.run(module, passes)
    llvm.NewPassManager._dispose(manager)
    manager.detach()


def _assembled(module: llvm.ModuleRef, environments: list[str]) -> ObjectCode:
    passes = _passes(machine := host().machine())
    module.triple, module.data_layout = host().triple, str(machine.target_data)
    _run_once(passes.getModulePassManager(), module, passes)
    values = (*module.functions, *module.global_variables)
    needed = [v.name for v in values if v.is_declaration and not v.name.startswith("llvm.")]
    code = machine.emit_object(module)
    implicit = (name for name in system.IMPLICIT_CALLS if name not in needed)
    return ObjectCode(code, [*needed, *(x for x in implicit if x.encode() in code)], environments)


def in_process(function: Callable[..., Any]) -> Any:
    """Compiles an entry point with Numba's own JIT, for code that `object_code` refuses."""
    return numba.cfunc(types.int64(*_words(function)))(function)


def register_numba_symbols(needed: Iterable[str]) -> None:
    """Tells LLVM the addresses of Numba's C helpers, which users' kernels may call."""
    rtsys.initialize(cpu_target.target_context)
    if not all(map(llvm.address_of_symbol, needed)):
        numba.get_num_threads()  # This loads the threading layer, which `prange` calls.
