"""Writes the function that ends a native call: it builds the result, and applies the write log."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CellType, MethodType
from typing import Any

import numpy as np

from ...base.arrays import is_constant
from ...base.members import MISSING, Holder, Member, Record
from ...base.tree import Flattener, Static, Tree
from ...errors import TraceError
from ..ir import Value
from ..libraries.matrices import Matrix
from ..lists.columns import real_items
from ..lists.items import assembled
from ..lists.tables import Table, TableRow, real_rows, refill
from ..lists.traced_list import TracedList
from ..tracing.memory_order import fortran_condition
from ..tracing.mixed import Mixed, retyped
from ..tracing.operands import as_target, as_tensor, current
from ..tracing.promotion import HugeInteger, speculate
from ..tracing.recorder import graph, graph_break, refusal
from ..tracing.storage import ListedArrays
from ..tracing.tensor import Tensor, size_number
from . import known
from .containers import OuterDict, OuterList
from .context import LogEntry, context, is_numeric
from .guards import Script, as_tuple, define
from .ranges import Range
from .variables import MaybeValue, read, settled
from .views import Views

#: A generated function of a graph's outputs and the kept objects, which returns the result.
Finish = Callable[[Sequence[Any], Sequence[Any]], Any]


class ResultWriter(Script):
    """Chooses a graph's outputs, and writes `finish`, which makes Python's result of them.

    `finish` takes the outputs, and the objects that the guards have kept for it. `by_value` is for
    `out=` and for device arrays: the result's numbers and views are then array outputs too.
    """

    def __init__(self, by_value: bool, is_on_device: bool) -> None:
        super().__init__("r")
        self._by_value, self._is_on_device = by_value or is_on_device, is_on_device
        self.outputs: list[Value] = []
        #: The expressions whose values the guards keep for `finish`, with their positions.
        self.kept: dict[str, int] = {}
        self._codes: dict[int, tuple[object, str]] = {}
        self._arrays: dict[str, Tensor] = {}
        #: The variables for the columns of each traced list, and the lines that bind them.
        self._columns: dict[ListedArrays, list[str]] = {}
        self._column_lines: list[str] = []
        #: The structure of the outputs, if the native call can give the result by itself.
        self.structure: Tree = None
        #: The structure of the result, if its leaves are the first outputs.
        self.visible: Tree = Static(None)
        #: Whether the outputs are the same with `by_value` as without.
        self.suits_any_call = False
        self.finish: Finish | None = None

    @property
    def lists(self) -> int:
        """The number of traced lists that `finish` turns into real ones."""
        return len(self._columns)

    def write(self, returned: object) -> None:
        """Sets `outputs`, `structure` and `finish` for the returned value and the logged writes."""
        trace = context()
        writes = [
            (m, trace.log[m]) for m in (*trace.written, *trace.log) if trace.log[m].is_written
        ]
        lists = [x for x in trace.stand_ins.values() if type(x) is OuterList and _is_changed(x)]
        if trace.subject.is_whole and not (writes or lists) and self._is_direct(returned):
            return
        with contextlib.suppress(_IndirectError, TraceError):
            if trace.subject.is_whole and type(settled(returned)) is not MaybeValue:
                self.visible = _Direct(by_value=True).tree(read(returned))
        result, stores = self._code(returned, self._by_value), []
        for member, entry in dict(writes).items():
            try:
                stores.append(self._store(member, entry))
            except TraceError as error:
                vars(error).setdefault("member", member)
                raise
        stores += map(self._list_store, lists)
        _require_apart([member for member, _ in writes], lists)
        if lists or any(type(member.holder) is list for member, _ in writes):
            _require_own_rows()
        building, self.lines = self.lines, []
        views = Views(self, list(self._arrays.values()), self._output, self._keep)
        self.lines += self._column_lines
        for name, tensor in self._arrays.items():
            self.lines.append(f"{name} = {self._as_listed(tensor, views.code_for(tensor))}")
        uses = Counter(x.storage for x in self._arrays.values())
        alone = (x for x in self._arrays.values() if uses[x.storage] == 1 and not x.elements.views)
        counts = Counter(self.outputs)
        whole = {x.value: x for x in alone if counts[x.value] == 1}
        self._note_orders((i, whole[x]) for i, x in enumerate(self.outputs) if x in whole)
        self.lines += [*building, *stores, f"return {result}"]
        self.structure = Flattener().tree((0,) * len(self.outputs))
        self.finish = define("outputs, kept", self.lines, self)

    def _is_direct(self, returned: object) -> bool:
        """Whether the native call can build the result unaided; if so, this sets the outputs.

        It can for new arrays and floats, in tuples, lists and dicts.
        """
        if type(returned := settled(returned)) is MaybeValue:
            return False
        flattener = _Direct(self._by_value)
        try:
            structure = flattener.tree(read(returned))
        except _IndirectError:
            return False
        tensors, inputs = [as_target(current(x)) for x in flattener.leaves], context().inputs
        updated = {
            id(x): x.storage.argument[0]
            for x in tensors
            if id(x) in context().sources and x.storage.argument and not x.is_scalar
            if inputs[x.storage.argument[0]].value
            is not graph().inputs[x.storage.argument[0]].value
        }
        if context().lists and any(x.storage.holders() for x in tensors):
            return False
        others = [x for x in tensors if id(x) not in updated and not x.is_scalar]
        self.suits_any_call = flattener.is_native and Views(self, tensors, str, str).are_apart(
            others
        )
        if not (self.suits_any_call or self._by_value):
            return False
        self.structure = self.visible = structure
        self.outputs = [tensor.value for tensor in tensors]
        self._note_orders(enumerate(tensors))
        if self.suits_any_call and not self._is_on_device:
            graph().scalar_outputs = {i: x.plain_type for i, x in enumerate(tensors) if x.is_scalar}
        graph().aliases = {i: updated[id(x)] for i, x in enumerate(tensors) if id(x) in updated}
        return True

    def _note_orders(self, results: Iterable[tuple[int, Tensor]]) -> None:
        for index, tensor in results:
            if tensor.ndim > 1 and (condition := fortran_condition(tensor.elements)) is not None:
                graph().fortran_conditions[index] = condition

    def _output(self, value: Value) -> str:
        self.outputs.append(value)
        return f"outputs[{len(self.outputs) - 1}]"

    def _keep(self, code: str) -> str:
        return f"kept[{self.keep(code)}]"

    def keep(self, code: str) -> int:
        """Has the guards keep the object that `code` gives, and returns its position."""
        return self.kept.setdefault(code, len(self.kept))

    def _store(self, member: Member, entry: LogEntry) -> str:
        """Returns the statement that applies one logged write."""
        value = settled(Member(entry.cell).get())
        holder = (
            self._keep(entry.holder.code) if entry.holder.code else self.constant(member.holder)
        )
        code, key = self._code(value), self.constant(member.key)
        if value is not MISSING and type(value) is not MaybeValue:
            if type(member.holder) is CellType:
                return f"{holder}.cell_contents = {code}"
            if type(member.holder) in (dict, list):
                return f"{holder}[{key}] = {code}"
        return f"{self.constant(Member)}({holder}, {key}).set({code})"

    def _list_store(self, outer: OuterList) -> str:
        """Returns the statement that brings a changed list from outside up to date."""
        holder, whole = self._keep(outer.source.code), current(outer)
        if whole is outer:
            return f"{holder}.extend({self._code(outer.appended)})"
        if type(whole) is Table:
            return f"{self.constant(refill)}({holder}, {self._list(whole.cells)})"
        if whole.is_rearranged:
            return f"{holder}[:] = {self._list(whole)}"
        return f"{holder}.extend({self._list(whole[whole.outer[1] :])})"

    def _list(self, items: TracedList) -> str:
        """Returns the expression for the real list that a traced list stands for."""
        if items.fill is not MISSING:
            count = self._code(size_number(items.length))
            return self.bind(f"[{self._code(items.fill)}] * {count}")
        if items.form is None:
            return self.bind("[]")
        if items.arrays.shares:
            raise refusal("a list's arrays are also elsewhere; put a .copy() of each in it")
        names = self._columns[items.arrays] = [self.variable() for _ in items.form.fields]
        for name, field, contents in zip(names, items.form.fields, items.contents(), strict=True):
            parts = ", ".join("None" if x is None else self._output(x.value) for x in contents)
            making = f"{self.constant(real_items)}({self.constant(field.types)}, {parts})"
            self._column_lines.append(f"{name} = {making}")
        tree, firsts = self.constant(items.form.tree), as_tuple(list(map(self._code, items.firsts)))
        return self.bind(f"{self.constant(assembled)}({tree}, {firsts}, {', '.join(names)})")

    def _as_listed(self, tensor: Tensor, code: str) -> str:
        """Returns the expression for an array, or for the returned list's item that it is."""
        storage = tensor.storage
        holders = [x for x, is_copied in storage.holders().items() if is_copied]
        is_given = (x.has_given and (x.shares or x.has_firsts) for x in holders)
        if self._columns.keys().isdisjoint(holders) and not any(is_given):
            return code
        copier, position = storage.entry or (None, None)
        if (
            not (copier and position)
            or holders != [copier]
            or copier.shares
            or tensor.elements.views
        ):
            raise refusal("an array is a result, and may be in a list too; put a .copy() there")
        index = f"{self._output(position)}.item()"
        return f"{self._columns[copier][0]}[{index}] if {index} >= 0 else {code}"

    def _code(self, item: object, by_value: bool = False) -> str:
        """Returns the expression for the real object that a value of the trace stands for."""
        item = settled(item)
        item = item if item is MISSING or type(item) is MaybeValue else read(item)
        if type(item) is np.ndarray and is_numeric(item) and not is_constant(item):
            item = as_target(item)
        context().spend(1)
        if id(item) not in self._codes:
            self._codes[id(item)] = item, self._new_code(item, by_value)
        return self._codes[id(item)][1]

    def _new_code(self, item: Any, by_value: bool) -> str:
        trace, kind, part = context(), type(item), functools.partial(self._code, by_value=by_value)
        if id(item) in trace.sources:
            return self._keep(trace.sources[id(item)][1].code)
        if item is MISSING or known.is_immutable(item) or is_constant(item):
            return self.constant(item)
        if kind is HugeInteger:
            return self.constant(item.exact)
        if isinstance(item, Tensor) or (kind is np.ndarray and item.dtype.kind in "mMV"):
            return self._tensor(as_tensor(item), by_value)
        if kind is Mixed:
            parts = (self._output(x.value) for x in (item.value, item.tag))
            return f"{self.constant(retyped)}({', '.join(parts)})"
        if kind is TracedList:
            return self._keep(item.outer[0].source.code) if item.outer else self._list(item)
        if kind is Table and item.outer:
            return self._keep(item.outer.source.code)
        if kind is Table:
            count, width = (part(size_number(size)) for size in (item.length, item.width))
            cells = self._list(item.cells)
            return self.bind(f"{self.constant(real_rows)}({cells}, {count}, {width})")
        if kind is MaybeValue:
            return self._maybe(item, part)
        if kind is dict:
            pairs = (f"{part(key)}: {part(value)}" for key, value in item.items())
            return self.bind(f"{{{', '.join(pairs)}}}")
        if kind is list or known.is_plain_tuple(kind):
            maker = "list(" if kind is list else f"tuple.__new__({self.constant(kind)}, "
            return self.bind(f"{maker}{as_tuple(list(map(part, item)))})")
        if isinstance(item, Record):
            return self._object(item, part)
        if kind in (slice, Range):
            ends = as_tuple(list(map(part, (item.start, item.stop, item.step))))
            return f"{'slice' if kind is slice else 'range'}{ends}"
        if kind is Matrix:
            return self.bind(f"{self.constant(np.asmatrix)}({part(item.A)})")
        if kind is MethodType and known.is_convertible(item.__func__):
            return f"{self.constant(kind)}({part(item.__func__)}, {part(item.__self__)})"
        if trace.outer.get(id(item)) is item and callable(item):
            return self.constant(item)
        name = (
            getattr(item, "plain_type", kind).__name__
            if isinstance(item, Holder)
            else kind.__name__
        )
        raise graph_break(f"it makes a {name}, which native code cannot return or store")

    def _tensor(self, tensor: Tensor, by_value: bool) -> str:
        if _is_boxed(tensor) and not self._by_value:
            graph().scalar_outputs[len(self.outputs)] = tensor.plain_type
            return self._output(tensor.value)
        if tensor.is_scalar and not by_value:
            return self.bind(
                self._output(tensor.value) + (".item()" if tensor.is_number else "[()]")
            )
        if self._by_value:
            return self._output(tensor.value)
        self._arrays[name := self.variable()] = tensor
        return name

    def _maybe(self, item: MaybeValue, part: Callable[[Any], str]) -> str:
        if item.flag is False:
            raise refusal(f"a variable has no single type, because of {item.problem}")
        if item.problem:
            with context().call("a variable"):
                speculate(item.flag.value, f"it has another type, because of {item.problem}")
            return part(item.value)
        flag = self._output(item.flag.value)
        return f"({part(item.value)} if {flag} else {self.constant(item.otherwise)})"

    def _object(self, item: Any, part: Callable[[Any], str]) -> str:
        kind = self.constant(item.plain_type)
        name = self.bind(f"{kind}.__new__({kind})")
        self._codes[id(item)] = item, name
        for key, value in vars(item).items():
            self.lines.append(f"object.__setattr__({name}, {self.constant(key)}, {part(value)})")
        return name


def _is_changed(outer: OuterList) -> bool:
    if (whole := current(outer)) is outer:
        return type(outer.appended) is TracedList or bool(outer.appended)
    if type(whole) in (Table, TableRow):
        return type(whole) is Table and whole.cells.is_rearranged
    is_grown = whole.outer and whole.size.cell_contents is not whole.outer[1]
    return whole.is_rearranged or bool(is_grown)


def _is_boxed(item: Any) -> bool:
    """Whether the entry point can make the object for a scalar result.

    It makes no Python int, since CPython shares the small ones.
    """
    is_scalar = type(item) is Tensor and item.is_scalar
    return is_scalar and item.dtype.char in ("d" if item.is_number else "bhilBHILefdFD")


class _IndirectError(Exception):
    """A result needs more than the native call gives."""


class _Direct(Flattener):
    """Flattens a result that the native call can build, or raises `_IndirectError`."""

    def __init__(self, by_value: bool) -> None:
        super().__init__()
        self._by_value, self._seen = by_value, set[int]()
        #: Whether the entry point makes the result as Python would have it.
        self.is_native = True

    def tree(self, item: object) -> Tree:
        context().spend(1)
        item = item if isinstance(item, Holder) else read(item)
        is_shared = id(item) in self._seen or id(item) in context().sources
        if type(item) in (list, dict) or isinstance(item, tuple):
            self.is_native &= not is_shared
            self._seen.add(id(item))
        return super().tree(item)

    def members(self, item: object) -> dict[Any, Any] | None:
        return super().members(item) if type(item) in (list, dict) else None

    def leaf(self, item: object) -> Tree:
        is_array = isinstance(item, Tensor) and not item.is_scalar
        is_array |= type(item) is np.ndarray and is_numeric(item) and not is_constant(item)
        is_number = isinstance(item, Tensor | Mixed) or is_numeric(item)
        if is_array or _is_boxed(item) or (is_number and self._by_value):
            self.is_native &= is_array or _is_boxed(item)
            return super().leaf(item)
        if not is_number and known.is_immutable(item):
            return Static(item)
        raise _IndirectError


def _are_distinct(tables: Sequence[Sequence[object]], lists: Sequence[object]) -> bool:
    every = [*itertools.chain(*tables), *lists]
    return len(set(map(id, every))) == len(every)


def _require_own_rows() -> None:
    """Guards that each row of a list of lists from outside is distinct from all other lists."""
    trace = context()
    outers = [x for x in trace.stand_ins.values() if type(x) is OuterList]
    tables = [x for x in outers if type(current(x)) is Table]
    groups = tables, [x for x in outers if type(current(x)) is not TableRow]
    if tables:
        if not _are_distinct(*([x.real for x in group] for group in groups)):
            raise refusal("a row of a list of lists is also used under another name; copy it")
        codes = (as_tuple([x.source.code for x in group]) for group in groups)
        trace.guards.check(f"{trace.guards.constant(_are_distinct)}({', '.join(codes)})")


def _require_apart(written: list[Member], lists: list[OuterList]) -> None:
    """Guards that containers which the trace took as distinct are so, if it has changed either."""
    trace = context()
    holders = {id(m.holder): (m.holder, entry.holder) for m, entry in trace.log.items()}
    wholes = [x for x in trace.stand_ins.values() if isinstance(x, OuterList | OuterDict)]
    holders = {id(x.real): (x.real, x.source) for x in wholes} | holders
    listed = {id(x.real) for x in wholes if x.is_listed or type(x) is OuterList}
    used: dict[int, set[Hashable]] = {key: set() for key in holders}
    for member, entry in trace.log.items():
        if entry.start.is_read or entry.is_written:
            used[id(member.holder)].add(member.key)
    changed = {id(member.holder) for member in written} | {id(x.real) for x in lists}
    pairs = []
    for a, b in itertools.combinations(holders, 2):
        (first, one), (second, other) = holders[a], holders[b]
        is_settled = not (one.code or other.code) or (one.is_own and other.is_own)
        may_meet = (a in changed or b in changed) and (used[a] & used[b] or listed & {a, b})
        if type(first) is type(second) and may_meet and not is_settled:
            pairs.append([s.code or trace.guards.constant(h) for h, s in (holders[a], holders[b])])
    codes = list(dict.fromkeys(itertools.chain(*pairs)))
    if len(pairs) > 4 * len(codes):
        trace.guards.check(f"len(set(map(id, {as_tuple(codes)}))) == {len(codes)}")
        return
    for x, y in pairs:
        trace.guards.check(f"{x} is not {y}")
