"""Prints the IR in Python's syntax. That text names a kernel, is stored, and is what is compiled.

It is canonical: variables are numbered as they appear, so equal kernels have equal text.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .expressions import (
    Call,
    LaneOp,
    Linear,
    LoadLanes,
    Type,
    Variable,
    apply,
    type_of,
    word,
)
from .statements import (
    Body,
    FailUnless,
    For,
    If,
    Let,
    LoopJump,
    Return,
    Set,
    Stmt,
    StoreLanes,
    UpdateTotal,
    While,
)
from .verifier import verify

_INDENT = "    "


class Printer:
    """Prints a CPU kernel, with the primitives of `jit_kernels/compiler/simd.py`."""

    def __init__(self, parameters: Sequence[Variable]) -> None:
        self._parameters, self._names = parameters, {x: x.stem for x in parameters}

    def function(self, name: str, body: Body, depth: int = 0) -> str:
        verify(body, self._parameters)
        header = f"def {name}({', '.join(x.stem for x in self._parameters)})"
        return "\n".join(self._block(header, body, _INDENT * depth))

    def text(self, x: object, is_operand: bool = False) -> str:
        match x:
            case Variable():
                return self._names[x]
            case LaneOp():
                return self._apply(x)
            case LoadLanes():
                return self._load(x)
            case Linear():
                code = self._linear(x)
                return f"({code})" if is_operand and " " in code else code
            case Call(function="[]", arguments=(words, position)):
                return f"{self.text(words)}[{position}]"
            case Call(function="select", arguments=(test, a, b)):
                code = "{} if {} else {}".format(*(self.text(x, True) for x in (a, test, b)))
            case Call(function=symbol, arguments=(a, b)) if not symbol[0].isalpha():
                code = f"{self.text(a, True)} {symbol} {self.text(b, True)}"
            case Call():
                return self._call(x)
            case _:
                return f'"{x}"' if isinstance(x, str) else str(x)
        return f"({code})" if is_operand else code

    def _spelled(self, function: str, *arguments: object) -> str:
        return f"{function}({', '.join(map(self.text, arguments))})"

    def _call(self, x: Call) -> str:
        return self._spelled(x.function, *x.arguments)

    def _apply(self, x: LaneOp) -> str:
        dtype = [x.type.name] if x.function == "cast" else []
        return self._spelled(f"simd.{x.function}", *dtype, *x.operands)

    def _linear(self, x: Linear) -> str:
        terms = [self.text(x.base, True)] if x.base != 0 else []
        for index, stride in x.steps:
            factor: Any = word(index) if type_of(index).is_element else index  # type: ignore[arg-type]
            # A factor of 1 folds away, and may leave an operator that binds less than `+`.
            is_product = isinstance(term := factor * stride, Call) and term.function == "*"
            terms += [self.text(term, not is_product)] if index != 0 else []
        return " + ".join(terms) or "0"

    def _load(self, x: LoadLanes) -> str:
        dtype, lanes = x.type
        if x.count is not None:
            return self._spelled("simd.gather", dtype, x.address, x.stride, x.count)
        if lanes == 1 or x.stride == x.type.itemsize:
            return self._spelled("simd.read", dtype, lanes, x.address)
        return self._spelled("simd.read_every", dtype, lanes, x.address, x.stride)

    def _store(self, s: StoreLanes) -> str:
        value = s.value
        if s.offsets is not None:
            return self._spelled("simd.write_at", s.function or "", value, s.address, s.offsets)
        if s.function:
            value = apply(s.function, LoadLanes(s.address, value.type, s.stride, s.count), value)
        if s.count is not None:
            return self._spelled("simd.scatter", value, s.address, s.stride, s.count)
        if value.type.lanes == 1 or s.stride == value.type.itemsize:
            return self._spelled("simd.write", value, s.address)
        return self._spelled("simd.write_every", value, s.address, s.stride)

    def _defined(self, variable: Variable) -> str:
        return self._names.setdefault(variable, f"{variable.stem}{len(self._names)}")

    def _block(self, header: str, body: Body, indent: str) -> Iterator[str]:
        yield f"{indent}{header}:"
        for statement in body:
            yield from self._lines(statement, indent + _INDENT)
        if not body:
            yield f"{indent}{_INDENT}pass"

    def _lines(self, s: Stmt, indent: str) -> Iterator[str]:
        match s:
            case Let(variable=variable):
                type_ = f": {variable.type}" if variable.type.is_element else ""
                yield f"{indent}{self._defined(variable)}{type_} = {self.text(s.value)}"
            case Set():
                yield f"{indent}{self.text(s.target)} = {self.text(s.value)}"
            case UpdateTotal():
                yield f"{indent}{self.text(s.total)} = {self.text(s.combined)}"
            case StoreLanes():
                yield indent + self._store(s)
            case For():
                trips = self._spelled("range", s.start, s.stop, *[s.step][: s.step != 1])
                yield from self._block(f"for {self._defined(s.counter)} in {trips}", s.body, indent)
            case While():
                yield from self._block(f"while {self.text(s.test)}", s.body, indent)
            case If():
                yield from self._block(f"if {self.text(s.test)}", s.then, indent)
                yield from self._block("else", s.otherwise, indent) if s.otherwise else ()
            case FailUnless():
                header = f"if unlikely({self.text(s.test, True)} == 0)"
                yield from self._block(header, [*s.report, Return(s.status)], indent)
            case Return():
                yield f"{indent}return {self.text(s.value)}"
            case LoopJump():
                yield indent + s.keyword


class GpuPrinter(Printer):
    """Prints a GPU kernel, with `jit_kernels/cuda/primitives.py`, where lanes are a *run*."""

    def _call(self, x: Call) -> str:
        match x.function, *x.arguments:
            case "address", word:
                return self.text(word, True)
            case "simd.start", dtype, function, _:
                return self._spelled("simd.neutral", dtype, function)
            case "simd.number", dtype, word:
                return self._spelled("simd.filled", dtype, word)
            case "simd.widened", lane, int(lanes):
                return _run_of([self.text(lane)] * lanes)
            case "min" | "max" as which, a, b:
                first, second = (self.text(operand, True) for operand in (a, b))
                return (
                    f"({first} if {first} {'<' if which == 'min' else '>'} {second} else {second})"
                )
            case str(function), run, *rest if x.is_lanewise and x.type.lanes > 1:
                lanes_ = (Call("[]", (run, lane)) for lane in range(x.type.lanes))
                return _run_of([self._spelled(function, lane, *rest) for lane in lanes_])
        return super()._call(x)

    def _apply(self, x: LaneOp) -> str:
        """Prints an elementwise function. 16-bit floats are held in float32, and rounded."""
        code = super()._apply(x)
        is_rounded = x.function != "cast" and _is_narrow_float(x.type)
        return f'simd.cast("{x.type.name}", {code})' if is_rounded else code

    def _load(self, x: LoadLanes) -> str:
        if x.type.lanes == 1:
            return self._spelled("simd.load", x.type.name, x.address)
        return self._spelled("simd.load_run", *x.type, x.address, x.stride, x.count)

    def _store(self, s: StoreLanes) -> str:
        value = s.value
        if value.type.lanes == 1:
            return self._spelled("simd.store", value.type.name, value, s.address)
        return self._spelled("simd.store_run", *value.type, value, s.address, s.stride, s.count)


def _run_of(lanes: Sequence[str]) -> str:
    return f"simd.run_of(({', '.join(lanes)}))"


def _is_narrow_float(type_: Type) -> bool:
    return type_.name in ("float16", "bfloat16")
