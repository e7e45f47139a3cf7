"""Asks Numba what a user's kernel returns and writes, which a trace must know to go on."""

from __future__ import annotations

import dis
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...base import tree
from ...base.tree import Tree
from ...graph.calls.kernels import OperandTypes
from ...graph.ops.user import Argument, Returned, rebuilt
from ...jit_kernels.layouts.arguments import GENERATOR, ArgumentType, dtype_named, name_of_dtype
from ..native import cache, routines
from ..native.fingerprint import fingerprint
from ..native.interrupts import uninterrupted
from ..native.keys import code_key


def argument_type(dtype: np.dtype, rank: int, written: bool) -> ArgumentType:
    return ArgumentType(name_of_dtype(dtype), rank, written)


def parameters_of(
    arguments: Iterable[Argument], types: Sequence[ArgumentType]
) -> tuple[object, ...]:
    """Returns `arguments` with types in place of the operands, for `stub.compiled_for`."""
    return tuple(rebuilt(x, types.__getitem__, lambda _: GENERATOR) for x in arguments)


def digest_of(function: Callable[..., object], parameters: tuple[object, ...]) -> tuple[str, bool]:
    """Returns the `fingerprint` of `function` and of the functions among its `parameters`."""
    prints = [fingerprint(function), *map(fingerprint, _functions_in(parameters))]
    return " ".join(digest for digest, _ in prints), all(shareable for _, shareable in prints)


def _functions_in(items: tuple[object, ...]) -> Iterator[object]:
    for item in items:
        if isinstance(item, tuple):
            yield from _functions_in(item)
        elif hasattr(item, "py_func"):
            yield item


def text_of(parameters: tuple[object, ...]) -> str:
    """Returns the `repr` of `parameters` without addresses, so it is the same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(parameters))


def _answer(
    question: str,
    function: Callable[..., object],
    parameters: tuple[object, ...],
    location: str,
    ask: Callable[[ModuleType, str], object],
) -> Any:
    """Returns the answer of `ask`, cached beside the code so a warm start compiles nothing."""
    digest, shareable = digest_of(function, parameters)
    key = code_key(f"{question} {digest} {text_of(parameters)}")
    if entry := cache.read(key):
        return json.loads(entry)
    with uninterrupted(), routines.compile_errors(location):
        answer = ask(routines.kernel_module("compiler.stub"), digest)
    if shareable:
        cache.write(key, json.dumps(answer).encode())
    return answer


def returns_of(
    function: Callable[..., object],
    arguments: Sequence[Argument],
    types: OperandTypes,
    location: str,
) -> tuple[Tree, tuple[Returned, ...]]:
    if _returns_nothing(getattr(function, "py_func", function)):
        return None, ()
    parameters = parameters_of(
        arguments, [argument_type(t.dtype, len(t.shape), w) for t, w in types]
    )

    def ask(stub: ModuleType, digest: str) -> object:
        compiled = stub.compiled_for(function, digest, parameters, False)
        return stub.described(compiled.signature.return_type)

    items: list[Returned] = []
    described = _answer("returns", function, parameters, location, ask)
    return tree.flatten(_outline(described, (), items), []), tuple(items)


def writes_of(
    function: Callable[..., object],
    arguments: Sequence[Argument],
    types: OperandTypes,
    location: str,
) -> set[int]:
    """Returns the positions of the arrays that `function` writes.

    An array counts as written if the function does not compile with that one read-only.
    """
    arrays = {position for position, (type_, _) in enumerate(types) if type_.shape}

    def parameters(written: set[int]) -> tuple[object, ...]:
        each = [
            argument_type(t.dtype, len(t.shape), i in written) for i, (t, _) in enumerate(types)
        ]
        return parameters_of(arguments, each)

    def ask(stub: ModuleType, digest: str) -> list[int]:
        def compiles(written: set[int]) -> bool:
            try:
                stub.compiled_for(function, digest, parameters(written), False)
            except stub.UndeclaredWriteError:
                return False
            return True

        return [] if compiles(set()) else [i for i in arrays if not compiles(arrays - {i})]

    return set(_answer("writes", function, parameters(set()), location, ask))


def _outline(described: Any, path: tuple[int, ...], items: list[Returned]) -> object:
    if isinstance(described, list):
        return tuple(_outline(item, (*path, i), items) for i, item in enumerate(described))
    if described is None:
        return None
    dtype, rank = dtype_named(described["dtype"]), int(described["rank"])
    items.append(Returned(dtype, rank, described["is_allocated"], path))
    return dtype


def _returns_nothing(function: Callable[..., object]) -> bool:
    """Whether the bytecode shows that `function` returns None, which spares asking Numba."""
    for before, instruction in itertools.pairwise(dis.get_instructions(function)):
        if instruction.opname == "RETURN_CONST" and instruction.argval is not None:
            return False
        is_none = before.opname == "LOAD_CONST" and before.argval is None
        if instruction.opname == "RETURN_VALUE" and (instruction.is_jump_target or not is_none):
            return False
    return True
