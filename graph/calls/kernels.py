"""Calls of users' Numba kernels during a trace."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...base.tree import Tree, unflatten
from ...descriptors import Descriptor, Tiling, desc
from ...errors import InputError
from .. import symbolic as sym
from ..builders.formats import storage_format
from ..ir import Value
from ..ops.user import Argument, Body, CudaKernelCall, KernelCall, PortableKernelCall, Returned
from ..shapes import TensorType
from ..symbolic import Int, Shape
from ..tracing.operands import as_size, as_tensor
from ..tracing.recorder import graph, recorder, refusal
from ..tracing.tensor import Storage, Tensor
from .declarations import (
    Operands,
    Outputs,
    allocated_sizes,
    apply_rule,
    as_operand,
    descriptors_of,
    ruled_size,
    tensors_in,
)

Rule = Callable[..., Any]
Names = Iterable[str | int]
#: Each operand's type, with whether it is written.
OperandTypes = Sequence[tuple[TensorType, bool]]
#: Ask the compiler what a function returns for some arguments, and which operands it writes to.
ReturnsOf = Callable[
    [Any, Sequence[Argument], OperandTypes, str], tuple[Tree, tuple[Returned, ...]]
]
WritesOf = Callable[[Any, Sequence[Argument], OperandTypes, str], set[int]]


def is_cuda(function: Any) -> bool:
    return ".cuda." in type(function).__module__


@dataclass(kw_only=True)
class KernelSpec:
    """A user's functions, with all that `tl.kernel` declares of them."""

    bodies: Sequence[Any]
    returns_of: ReturnsOf
    #: Given in place of `inplace`, for a function that is called with no wrapper.
    writes_of: WritesOf | None = None
    outputs: Rule | None = None
    launch: Rule | None = None
    tiling: Rule | None = None
    workspace: Rule | None = None
    inplace: Names = ()
    zeroed: Names = ()
    optional: Names = ()
    constants: Mapping[str | int, Any] = field(default_factory=dict)
    formats: Mapping[str | int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        signatures = list(map(_signature, self.bodies))
        self.name = f"kernel {getattr(self.bodies[0], 'py_func', self.bodies[0]).__name__}"
        self.parameters = dict(signatures[0].parameters)
        self.cpu = [body for body in self.bodies if not is_cuda(body)]
        self.cuda = [body for body in self.bodies if is_cuda(body)]
        if self.launch is not None and not (self.cuda and callable(self.launch)):
            raise InputError(
                f"{self.name}: launch= takes a rule, and only for a @cuda.jit function"
            )
        for role in "outputs", "tiling", "workspace":
            if (rule := getattr(self, role)) is not None and not callable(rule):
                raise InputError(f"{self.name}: expected a function for {role}=, got {rule!r}")
        if max(len(self.cpu), len(self.cuda)) > 1 and self.tiling is None:
            raise InputError(f"{self.name}: several bodies need a tiling= rule to choose one")
        for role in "constants", "formats":
            if not isinstance(getattr(self, role), Mapping):
                raise InputError(f"{self.name}: expected a dict by parameter for {role}=")
        self._inplace, self._zeroed, self._optional = (
            set(self._named(role)) for role in ("inplace", "zeroed", "optional")
        )
        self._constants = dict(zip(self._named("constants"), self.constants.values(), strict=True))
        formats = map(storage_format, self.formats.values())
        self._formats = dict(zip(self._named("formats"), formats, strict=True))

    @property
    def free_parameters(self) -> list[inspect.Parameter]:
        return [p for name, p in self.parameters.items() if name not in self._constants]

    def record(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a call to the trace, and returns the stand-ins for its outputs."""
        given, names = self._in_order(args, kwargs), list(self.parameters)
        written = self._inplace if self.writes_of is None else self._written(given)
        items = [
            as_operand(item, name in written, is_rich=not self.cuda)
            for item, name in zip(given, itertools.chain(names, itertools.repeat("")), strict=False)
        ]
        tensors = {id(item): item for item in tensors_in(items)}
        with recorder().call(self.name, [tensor.value for tensor in tensors.values()]):
            declared = apply_rule("outputs", self.outputs, items) if self.outputs else ()
            descriptors = descriptors_of(declared, "outputs")
            spaces = self._workspaces(items)
            tiling = self._tiling(items)
            launch = self._launch(items, tiling)
            added = len(descriptors) + len(spaces) + (len(tiling.data) if tiling else 0)
            items += map(as_operand, self._defaults(len(items), added + self._takes_block(0)))

            formats = [self._formats.get(name) for name in names] + [None] * added
            first, count = len(items), len(descriptors)
            outputs = Outputs(descriptors, formats[first : first + count])
            scratch = Outputs(spaces, formats[first + count :][: len(spaces)], "workspace")
            if scratch.reports:
                raise refusal(f"{self.name}: a workspace cannot have a size of tl.at_most")
            bodies = [self._body(f, len(items), added, outputs.reports) for f in self.bodies]

            operands = Operands()
            arguments = tuple(
                operands.add(item, storage, name in written)
                for item, storage, name in zip(items, formats, names, strict=False)
            )
            filled = (*outputs.types, *scratch.types)
            structure, returns = self._returns(operands, arguments, filled)
            zeroed = self._positions_zeroed(names[first : first + len(filled)])
            if any(body.takes_sizes for body in bodies):
                zeroed += (len(filled),)
            kind = PortableKernelCall if self.cpu and self.cuda else KernelCall
            op = (kind if self.cpu else CudaKernelCall)(
                title=self.name,
                arguments=arguments,
                updated=operands.updated,
                outputs=filled
                + tuple(TensorType(r.dtype, ()) for r in returns if not r.is_allocated),
                returns=returns,
                reports=outputs.reports + allocated_sizes(returns),
                zeroed=zeroed,
                cleans=tiling.clean if tiling else 1,
                is_needed=not descriptors or operands.draws,
                cpu=tuple(body for body in bodies if not is_cuda(body.function)),
                cuda=tuple(body for body in bodies if is_cuda(body.function)),
                key=tiling.key if tiling else 0,
                data=tuple(map(operands.add, tiling.data)) if tiling else (),
                blocks=tiling.blocks if tiling else None,
                launch=launch,
            )
            results = operands.call(op)
            if returns:
                return unflatten(structure, map(_as_returned, results.returned(), returns))
            made = tuple(Tensor(Storage(value)) for value in outputs.values(results))
        return made[0] if isinstance(declared, Descriptor) else made or None

    def _named(self, role: str) -> list[str]:
        """Returns the names of the parameters that the declaration `role` gives by name or
        position.
        """
        names, given = list(self.parameters), list(getattr(self, role))
        known: dict[str | int, str] = dict(enumerate(names)) | {name: name for name in names}
        if unknown := [item for item in given if item not in known]:
            raise InputError(f"{self.name}: {role}= expected some of {names}, got {unknown}")
        return [known[item] for item in given]

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns the inputs by position, with the constants and the defaults that rules need."""
        items, given, named = [], list(args), dict(kwargs)
        supplied = {*self._constants, *self._optional, *named}
        least = max(
            *(_arity(rule) for rule in (self.outputs, self.workspace, self.tiling, self.launch)),
            *(position + 1 for position, name in enumerate(self.parameters) if name in supplied),
        )
        for position, (name, parameter) in enumerate(self.parameters.items()):
            if name in self._constants:
                items.append(self._constants[name])
            elif given:
                items.append(given.pop(0))
            elif name in named:
                items.append(named.pop(name))
            elif name in self._optional:
                items.append(None)
            elif position < least and parameter.default is not parameter.empty:
                items.append(parameter.default)
            else:
                break
        if named:
            names = [parameter.name for parameter in self.free_parameters]
            raise refusal(f"{self.name}: expected {names}, got keywords {list(named)}")
        return items + given

    def _defaults(self, given: int, added: int) -> list[Any]:
        missing = list(self.parameters.values())[given : len(self.parameters) - added]
        return (
            [p.default for p in missing] if all(p.default is not p.empty for p in missing) else []
        )

    def _takes_block(self, position: int) -> bool:
        return self.tiling is not None and not is_cuda(self.bodies[position])

    def _body(self, function: Any, given: int, added: int, reports: int) -> Body:
        """Returns one body of the op, after checking its number of parameters."""
        names = list(_signature(function).parameters)
        spare = len(names) - given - added - self._takes_block(self.bodies.index(function))
        can_return = not (is_cuda(function) or self.tiling)
        if spare not in ({0} if not reports else {0, 1} if can_return else {1}):
            needs = {
                "its workspaces": self.workspace,
                "an array for the sizes": reports and not can_return,
                "the tiling data": self.tiling,
                "the block's number": self.tiling and not is_cuda(function),
            }
            more = ", then ".join(text for text, is_needed in needs.items() if is_needed)
            raise refusal(
                f"{self.name} takes {len(names)} parameters {names}, but got {given} arguments and "
                + (f"needs its outputs, then {more}" if more else f"{added} declared outputs")
            )
        return Body(function, takes_sizes=bool(spare))

    def _workspaces(self, items: list[Any]) -> list[Descriptor]:
        declared = apply_rule("workspace", self.workspace, items) if self.workspace else ()
        return [
            item if isinstance(item, Descriptor) else desc(item, np.uint8)
            for item in (declared if isinstance(declared, tuple | list) else [declared])
        ]

    def _tiling(self, items: list[Any]) -> Tiling | None:
        """Applies the `tiling=` rule. Its counts become symbolic sizes, and its data stand-ins."""
        if self.tiling is None:
            return None
        given = apply_rule("tiling", self.tiling, items)
        given = given if isinstance(given, Tiling) else Tiling(given)
        key, count = as_size(given.key, "the tiling key"), max(len(self.cpu), len(self.cuda))
        message = f"expected a tiling key from 0 to {count - 1}, got {{}}"
        graph().require(sym.every(sym.at_most(0, key), sym.less(key, count)), message, key)
        if {len(self.cpu), len(self.cuda)} - {0, 1, count}:
            raise refusal(f"{self.name}: expected one body or {count} on each device")
        data = given.data if isinstance(given.data, tuple | list) else [given.data]
        tensors = list(map(as_tensor, data))
        graph().require(int(not any(t.ndim for t in tensors)), "expected scalars as tiling data")
        blocks, threads = (ruled_size(size, "tiling") for size in (given.blocks, given.threads))
        clean = 1 - sym.equal(as_size(given.clean, "clean"), 0)
        return Tiling(blocks, key, tensors, clean, threads)

    def _launch(self, items: list[Any], tiling: Tiling | None) -> tuple[Shape, Shape, Int] | None:
        """Returns the grid, the block and the shared bytes of a CUDA body, or None."""
        if not self.cuda:
            return None
        if tiling and not self.launch:
            return (tiling.blocks, 1, 1), (tiling.threads, 1, 1), 0
        launch = self.launch and apply_rule("launch", self.launch, items)
        if not isinstance(launch, tuple | list) or len(launch) not in (2, 3):
            raise refusal(
                f"{self.name}: expected kernel[grid, block](...), tiling=, or a launch= rule "
                f"that gives (grid, block[, shared_bytes]), got {launch!r}"
            )
        grid, block, (shared, *_) = (
            [ruled_size(size, "launch") for size in desc(sizes, int).shape]
            for sizes in (*launch, 0)[:3]
        )
        graph().require(int(max(len(grid), len(block)) <= 3), "a grid or block has at most 3 sizes")
        return (*grid, 1, 1, 1)[:3], (*block, 1, 1, 1)[:3], shared

    def _positions_zeroed(self, filled: list[str]) -> tuple[int, ...]:
        if others := sorted(self._zeroed - set(filled)):
            raise refusal(f"{self.name}: zeroed= expected outputs or workspaces, got {others}")
        return tuple(position for position, name in enumerate(filled) if name in self._zeroed)

    def _returns(
        self, operands: Operands, arguments: Sequence[Any], filled: Sequence[TensorType]
    ) -> tuple[Tree, tuple[Returned, ...]]:
        """Returns the structure and types of the function's result, as Numba infers them."""
        if self.outputs or self.tiling or self.cuda:
            return None, ()
        types = [(x.type, i in operands.updated) for i, x in enumerate(operands.values)]
        passed = [*arguments, *range(len(types), len(types) + len(filled))]
        types += [(type_, True) for type_ in filled]
        return self.returns_of(self.bodies[0], passed, types, graph().location)

    def _written(self, given: Sequence[Any]) -> set[str]:
        """Returns the parameters that an undeclared function writes to, as Numba finds them."""
        assert self.writes_of is not None
        operands, names = Operands(), list(self.parameters)
        items = list(map(as_operand, [*given, *self._defaults(len(given), 0)]))
        with recorder().call(self.name):
            self._body(self.bodies[0], len(items), 0, 0)
            arguments = list(map(operands.add, items))
            types = [(value.type, False) for value in operands.values]
            positions = self.writes_of(self.bodies[0], arguments, types, graph().location)
        return {
            name
            for name, item in zip(names, items, strict=True)
            if any(operands.add(tensor) in positions for tensor in tensors_in([item]))
        }


def _signature(function: Any) -> inspect.Signature:
    source = getattr(function, "py_func", function)
    if not inspect.isfunction(source):
        raise InputError(
            f"kernel: expected a Python or @njit function, or a @cuda.jit one, got {function!r}"
        )
    signature = inspect.signature(source)
    if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values()):
        raise InputError(f"kernel {source.__name__}: expected plain parameters, got {signature}")
    return signature


def _arity(rule: Rule | None) -> int:
    """Returns the number of positional arguments that a rule requires."""
    try:
        parameters = inspect.signature(rule).parameters.values() if rule else ()
    except ValueError:
        return 0
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def _as_returned(value: Value, item: Returned) -> Tensor:
    """Returns the stand-in for a returned value.

    A real scalar is a Python number, as from Numba.
    """
    if item.is_allocated:
        return Tensor(Storage(value))
    return Tensor.of(value, is_number=value.dtype.kind in "biuf")
