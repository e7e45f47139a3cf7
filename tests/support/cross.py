"""Compiles the engine's kernels for another CPU or system, in a process that runs none of them."""

import importlib
import inspect
import pickle
import pkgutil
import re
import shlex
import subprocess
import sys
import traceback
from dataclasses import astuple
from unittest import mock

import llvmlite.binding as llvm

from thunkline import jit_kernels
from thunkline.engine.native import compile_workers
from thunkline.engine.native.prebuilding import common_routines
from thunkline.engine.native.routines import Routine, built_in
from thunkline.jit_kernels.layouts.host import host

LINUX_ON_ARM, MACOS_ON_ARM = "aarch64-unknown-linux-gnu", "arm64-apple-darwin"

#: Parameters for each maker of kernels that the package does not come with.
_SAMPLES = {
    "cpu.linalg.sparse.add_partials": [("float64",)],
    "cpu.linalg.sparse.multiply": [(x, "float64", "int32") for x in ("csr", "csc", "coo")],
    "cpu.matmul.matmul": [("int32", "any")],
    "cpu.recurrent.recurrence": [
        ("float32", "GRU", 3, ((("sigmoid", ()), ("tanh", ())),), None, False)
    ],
    "cpu.sampling.counts": [("exported",), ("legacy_binomial",)],
    "cpu.sampling.reals": [("exported",), ("legacy_beta",), ("gauss",)],
    "cpu.selection.find_extreme": [("float16", "maximum")],
    "cpu.selection.rank": [("float32",)],
    "cpu.selection.runs": [("int64",)],
    "cpu.selection.search": [("float64",)],
    "cpu.sequential.accumulate": [("float16", "add")],
    "cpu.sequential.accumulate_parts": [("int64", "multiply")],
    "cpu.sorting.sort": [("float32",)],
    "cpu.sorting.split": [("float64",)],
    "cpu.trees.tree_ensemble": [("float32", "add", -0.0)],
}
#: The name, bits and block of some weights, and the dtype of the rows that they multiply.
NARROW_FORMATS = [
    ("int8", 8, 0, "uint8"),
    ("depthwise", 16, 0, "uint8"),
    *(("blocks", bits, 32, rows) for bits in (4, 8) for rows in ("int8", "float32")),
    *((halves, 16, 0, "float32") for halves in ("float16", "bfloat16")),
]


def retarget(triple, cpu, features=""):
    """It must come before the kernels' modules are imported, which read the host's sizes."""
    assert f"{jit_kernels.__name__}.compiler.simd" not in sys.modules
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    vars(host()).clear()
    vars(host()).update(triple=triple, cpu=cpu, features=features)


def narrow_product(name, bits, block, rows, vectors):
    return built_in("cpu.quantized.product", "panel_sums", name, bits, block, False, rows, vectors)


def every_routine():
    """Each entry point, and each maker of them for one or more sets of parameters."""
    found = list(common_routines())
    for info in pkgutil.walk_packages(jit_kernels.__path__, f"{jit_kernels.__name__}."):
        name = info.name.removeprefix(f"{jit_kernels.__name__}.")
        if name.startswith(("cpu.", "planner.", "runtime.")):
            functions = inspect.getmembers(importlib.import_module(info.name), inspect.isfunction)
            found += (built_in(name, x) for x, f in functions if _is_entry_point(f, info.name))
    for path, samples in _SAMPLES.items():
        found += (built_in(*path.rsplit(".", 1), *parameters) for parameters in samples)
    found += (narrow_product(*format_, 2) for format_ in NARROW_FORMATS)
    return list(dict.fromkeys(found))


def _is_entry_point(function, module):
    *parameters, _ = function.__annotations__.values() or [None]
    is_public = function.__module__ == module and not function.__name__.startswith("_")
    return is_public and set(parameters) == {"int"}


def assembly_of(routine):
    """With LLVM's comments, which mark each spill and reload."""

    def emit(machine, module):
        machine.set_asm_verbosity(True)
        return machine.emit_assembly(module).encode()

    with mock.patch.object(llvm.TargetMachine, "emit_object", emit):
        return routine.compile().code.decode()


def multiplying_blocks(assembly):
    """The basic blocks of Arm's assembly that lie in a loop and have several multiply-adds."""
    blocks = re.split(r"\n(?:\.?LBB\w+:|(?://|;) %bb)", assembly)
    in_loops = (block for block in blocks if re.search("in Loop|Loop Header", block))
    return [x for x in in_loops if len(re.findall(r"\t(?:fmla|mla|u?s?dot)\b", x)) >= 8]


def vector_spills(block):
    return len(re.findall(r"\t[sdq]\d+, .*(?:Spill|Reload)", block))


def compile_outside(command):
    """From now on `command`, a native process that runs `serve`, compiles for this emulated one.

    Emulated, Numba and LLVM would take nearly all the time. Users' kernels still compile here, as
    does all that a new process needs. Returns the function that ends it.
    """
    server = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    compile_here = Routine.compile

    def compile_(routine):
        if not routine.is_portable:
            return compile_here(routine)
        pickle.dump((astuple(host()), routine), server.stdin)
        server.stdin.flush()
        if isinstance(code := pickle.load(server.stdout), Exception):
            raise code
        return code

    Routine.compile, compile_workers._MOST_WORKERS = compile_, 0
    return server.communicate


def serve():
    """Answers each target and routine on standard input with the code, or with the error."""
    while sys.stdin.buffer.peek():
        target, routine = pickle.load(sys.stdin.buffer)
        if target != astuple(host()):
            retarget(*target)
        try:
            answer = routine.compile()
        except Exception:
            answer = RuntimeError(traceback.format_exc())
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    serve()
