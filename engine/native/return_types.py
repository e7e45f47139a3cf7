"""Finds what a user's Numba function returns, for a trace that must go on from that."""

from __future__ import annotations

import dis
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.ops.user import Returned
from ...graph.tracing import tree
from ...graph.tracing.tree import Tree
from ...jit_kernels.layouts.arguments import ArgumentType
from ...jit_kernels.layouts.host import ObjectCode
from . import cache, loader, routines
from .fingerprint import fingerprint


def returns_of(
    function: Any, arguments: Sequence[Any], location: str
) -> tuple[Tree, tuple[Returned, ...]]:
    """The answer is cached beside the code, so that a warm start compiles nothing."""
    if _returns_nothing(getattr(function, "py_func", function)):
        return None, ()
    parameters = tuple(
        ArgumentType(item[0].dtype.name, len(item[0].shape), item[1])
        if isinstance(item, tuple)
        else item
        for item in arguments
    )
    digest, shareable = fingerprint(function)
    key = loader.key_of(f"returns {digest} {parameters}")
    if entry := cache.read(key):
        described = json.loads(entry.code)
    else:
        with loader.uninterrupted(), routines.compile_errors(location):
            stub = routines.kernel_module("compiler.stub")
            compiled = stub.compiled_for(function, digest, parameters, False)
            described = stub.described(compiled.signature.return_type)
        if shareable:
            cache.write(key, ObjectCode(json.dumps(described).encode(), [], []))
    items: list[Returned] = []
    return tree.flatten(_outline(described, (), items), []), tuple(items)


def _outline(described: Any, path: tuple[int, ...], items: list[Returned]) -> Any:
    if isinstance(described, list):
        return tuple(_outline(item, (*path, i), items) for i, item in enumerate(described))
    if described is None:
        return None
    dtype, rank = np.dtype(described["dtype"]), int(described["rank"])
    items.append(Returned(dtype, rank, described["is_allocated"], path))
    return dtype


def _returns_nothing(function: Any) -> bool:
    """Whether the bytecode shows it, which spares most kernels the question."""
    for before, instruction in itertools.pairwise(dis.get_instructions(function)):
        if instruction.opname == "RETURN_CONST" and instruction.argval is not None:
            return False
        is_none = before.opname == "LOAD_CONST" and before.argval is None
        if instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or not is_none):
            return False
    return True
