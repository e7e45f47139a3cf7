"""Translates the printed loop IR straight to LLVM, many times faster than Numba would type it.

The source is one Python function of int64 parameters. It may use `for` over a `range`, `while`,
`if`, `break`, `return`, integer arithmetic and comparisons, `block[word]`, the functions of `simd`,
and those of `_Translator` whose names start with `call_`. A value is a constant, an int64, an
address or a vector, and a variable keeps its kind.
"""

from __future__ import annotations

import ast
from collections import Counter
from typing import Any

from llvmlite import ir

from . import simd
from .intrinsics import I8, I64, POINTER, Typed, at, call_named

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and_"}
# The generators divide only sizes and counts.
_ARITHMETIC |= {ast.FloorDiv: "udiv", ast.Mod: "urem"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.GtE: ">="}
_COMPARISONS[ast.Gt] = ">"


def translate(source: str, symbol: str, triple: str) -> ir.Module:
    """Returns an LLVM module that exports the function of `source` as `symbol`."""
    [definition] = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    module, names = ir.Module(symbol), [parameter.arg for parameter in definition.args.args]
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(I64, [I64] * len(names)), symbol)
    translator = _Translator(function, definition)
    translator.variables |= zip(names, function.args, strict=True)
    translator.block(definition.body)
    return module


class _Translator(ast.NodeVisitor):
    def __init__(self, function: ir.Function, definition: ast.FunctionDef) -> None:
        self._builder = builder = ir.IRBuilder(function.append_basic_block("slots"))
        builder.branch(start := builder.append_basic_block())
        builder.position_at_end(start)
        names = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
        self._stores = Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
        #: The latest value of each variable. One that is assigned more than once is loaded from its
        #: stack slot.
        self.variables: dict[str, Any] = {}
        self._slots: dict[tuple[str, ir.Type], ir.Value] = {}
        self._exits: list[ir.Block] = []

    def block(self, statements: list[ast.stmt], then: ir.Block | None = None) -> None:
        for statement in statements:
            self.visit(statement)
        if not self._builder.block.is_terminated:
            self._builder.branch(then)

    def generic_visit(self, node: ast.AST) -> None:
        raise SyntaxError(f"generated source cannot have {ast.unparse(node)}")

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Return(self, node: ast.Return) -> None:
        self._builder.ret(self._word(node.value))

    def visit_Break(self, node: ast.Break) -> None:
        self._builder.branch(self._exits[-1])

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        [target] = node.targets if isinstance(node, ast.Assign) else [node.target]
        if isinstance(target, ast.Subscript):
            self._builder.store(self._word(node.value), self._element(target))
            return
        assert isinstance(target, ast.Name)
        value = self.variables[target.id] = self._computed(node.value)
        if self._stores[target.id] > 1:
            self._builder.store(_plain(value), self._slot(target.id))

    visit_AnnAssign = visit_Assign  # noqa: N815

    def visit_If(self, node: ast.If) -> None:
        builder, test = self._builder, self._truth(node.test)
        *sides, after = (builder.append_basic_block() for _ in range(3))
        builder.cbranch(test, *sides)
        for side, statements in zip(sides, (node.body, node.orelse), strict=True):
            builder.position_at_end(side)
            self.block(statements, after)
        builder.position_at_end(after)

    def visit_While(self, node: ast.While) -> None:
        self._builder.branch(head := self._builder.append_basic_block())
        self._builder.position_at_end(head)
        self._loop(self._truth(node.test), node.body, head)

    def visit_For(self, node: ast.For) -> None:
        assert isinstance(node.iter, ast.Call) and isinstance(node.target, ast.Name)
        builder, bounds = self._builder, list(map(self._word, node.iter.args))
        start, stop, step = [*([I64(0)] * (len(bounds) == 1)), *bounds, I64(1)][:3]
        before, (head, latch) = builder.block, (builder.append_basic_block() for _ in range(2))
        builder.branch(head)
        builder.position_at_end(head)
        index = self.variables[node.target.id] = builder.phi(I64)
        with builder.goto_block(latch):
            index.add_incoming(start, before)
            index.add_incoming(builder.add(index, step, flags=["nsw"]), latch)
            builder.branch(head)
        self._stores[node.target.id] = 1
        self._loop(builder.icmp_signed("<", index, stop), node.body, latch)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return ast.literal_eval(node)

    def visit_Name(self, node: ast.Name) -> Any:
        value = self.variables[node.id]
        if self._stores[node.id] <= 1:
            return value
        loaded = self._builder.load(self._slot(node.id))
        return Typed(value.type, loaded) if isinstance(value, Typed) else loaded

    def visit_Subscript(self, node: ast.Subscript) -> ir.Value:
        return self._builder.load(self._element(node))

    def visit_BinOp(self, node: ast.BinOp) -> ir.Value:
        left, right = self._computed(node.left), self._word(node.right)
        if left.type == POINTER and isinstance(node.op, ast.Add):
            return self._builder.gep(left, [right])
        left = self._builder.ptrtoint(left, I64) if left.type == POINTER else left
        return getattr(self._builder, _ARITHMETIC[type(node.op)])(left, right)

    def visit_Compare(self, node: ast.Compare) -> ir.Value:
        [comparison], sides = node.ops, map(self._word, (node.left, *node.comparators))
        holds = self._builder.icmp_signed(_COMPARISONS[type(comparison)], *sides)
        return self._builder.zext(holds, I64)

    def visit_IfExp(self, node: ast.IfExp) -> ir.Value:
        sides = map(self._computed, (node.body, node.orelse))
        return self._builder.select(self._truth(node.test), *sides)

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute):
            function = getattr(simd, node.func.attr)
            return function.direct(self._builder, *map(self.visit, node.args))
        assert isinstance(node.func, ast.Name)
        return getattr(self, f"call_{node.func.id}")(*node.args)

    def call_min(self, a: ast.expr, b: ast.expr) -> ir.Value:
        x, y = self._word(a), self._word(b)
        return self._builder.select(self._builder.icmp_signed("<", x, y), x, y)

    def call_max(self, a: ast.expr, b: ast.expr) -> ir.Value:
        x, y = self._word(a), self._word(b)
        return self._builder.select(self._builder.icmp_signed("<", x, y), y, x)

    def call_unlikely(self, test: ast.expr) -> ir.Value:
        return call_named(self._builder, "llvm.expect.i64", I64, self._word(test), I64(0))

    def call_address(self, word: ast.expr) -> ir.Value:
        return at(self._builder, self._word(word), I8)

    def call_stack(self, size: ast.expr) -> ir.Value:
        """Allocates `size` bytes on the stack.

        LLVM keeps them in registers if all offsets are constant and the address never escapes.
        """
        with self._builder.goto_entry_block():
            memory = self._builder.alloca(ir.ArrayType(I8, self.visit(size)))
            memory.align = 32
            return self._builder.bitcast(memory, POINTER)

    def call_call(self, function: ast.expr, *arguments: ast.expr) -> ir.Value:
        type_ = ir.FunctionType(I64, [I64] * len(arguments))
        callee = self._builder.inttoptr(self._word(function), type_.as_pointer())
        return self._builder.call(callee, list(map(self._word, arguments)))

    def _loop(self, test: ir.Value, body: list[ast.stmt], then: ir.Block) -> None:
        builder = self._builder
        trip, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(test, trip, after)
        builder.position_at_end(trip)
        self._exits.append(after)
        self.block(body, then)
        builder.position_at_end(self._exits.pop())

    def _slot(self, name: str) -> ir.Value:
        key = name, _plain(self.variables[name]).type
        if key not in self._slots:
            with self._builder.goto_entry_block():
                self._slots[key] = self._builder.alloca(key[1])
        return self._slots[key]

    def _element(self, node: ast.Subscript) -> ir.Value:
        words = at(self._builder, self.visit(node.value), I64)
        return self._builder.gep(words, [self._word(node.slice)])

    def _computed(self, node: Any) -> Any:
        value = self.visit(node)
        return I64(int(value)) if isinstance(value, int) else value

    def _word(self, node: Any) -> ir.Value:
        value = self._computed(node)
        return self._builder.ptrtoint(value, I64) if value.type == POINTER else value

    def _truth(self, node: ast.expr) -> ir.Value:
        return self._builder.icmp_signed("!=", self._word(node), I64(0))


def _plain(value: Any) -> ir.Value:
    return value.value if isinstance(value, Typed) else value
