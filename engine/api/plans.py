"""An executable's plans, and where the next comes from: the cache, or else the compiler."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...base import tree
from ...base.device_names import CPU
from ...base.system import return_free_memory
from ..native.interrupts import uninterrupted
from ..plan.loading import LoadedPlan
from ..plan.plan import Plan
from ..plan.signature import CallSignature
from ..store import objects, weights
from ..variants import Options, Variant, is_verified

if TYPE_CHECKING:
    from ..compiler import Compiler

# Beyond this many variants, the oldest goes.
MOST_VARIANTS = 64
# The most plans in the cache for one graph. They differ in the guards that compiling has added.
_MOST_STORED = 16
_NOT_IN_PLANS: dict[str, Any] = {"memory_limit": None, "threads": None}
# Tidying takes as long as compiling a small graph, whose garbage can wait.
_LEAST_COLLECTED_BYTES = 4 << 20


class Plans:
    """The loaded plans of one executable. Hold `loader.COMPILE_LOCK` to change them."""

    def __init__(self, options: Options) -> None:
        #: Replaced and never changed, so that any thread may read it.
        self.loaded: list[LoadedPlan] = []
        self._options, self._count = options, 0
        self._has_probes = options.dump is not None or options.dump_only or options.check_finite
        # Making the compiler checks the options of its probes.
        self._compiler = self._new_compiler() if self._has_probes else None
        self._needs_blueprints = False

    def require_blueprints(self) -> None:
        """Stops using cached plans, which lack the blueprints that reports need."""
        self._needs_blueprints = True
        self.loaded = [plan for plan in self.loaded if plan.blueprint]

    def add(
        self, signature: CallSignature, variant: Variant, serves: Callable[[LoadedPlan], bool]
    ) -> None:
        """Adds a plan for `variant`: a cached one that `serves` the call, or else a new one."""

        def load(plan: Plan, blueprint: object = None) -> LoadedPlan:
            flat = tree.flatten((0,) * len(plan.outputs), [])
            result = flat if variant.is_variadic else variant.result
            return LoadedPlan(plan, signature, result, variant.watches, blueprint)

        vacant = None
        for name in self._names(signature, variant):
            vacant = name
            if (stored := objects.read(name, variant.streams)) is None:
                break
            if serves(loaded := load(stored)):
                self._append(loaded)
                return
        self._compiler = self._compiler or self._new_compiler()
        plan, blueprint = self._compiler.compile(signature.residency, variant)
        self._append(load(plan, blueprint))
        if vacant and not plan.owners:
            objects.write(vacant, plan, variant.streams)

    def tidy(self) -> None:
        """Returns to the system the memory that making the last plan has left unused."""
        last = self.loaded[-1]
        is_large = sum(last.plan.weights.values()) >= _LEAST_COLLECTED_BYTES
        if last.blueprint:
            if is_large:
                gc.collect()
            return_free_memory()
        weights.drop_idle_pages()

    def clear(self) -> None:
        self.loaded, self._compiler = [], None

    def _names(self, signature: CallSignature, variant: Variant) -> Iterator[str]:
        """Yields the cache keys under which the variant's plans may be stored."""
        is_checked = is_verified(self._options) or self._has_probes
        if is_checked or self._needs_blueprints or signature.residency:
            return
        if content := variant.content():
            options = replace(self._options, device=self._options.device or CPU, **_NOT_IN_PLANS)
            yield from (f"plan {number} {options} {content}" for number in range(_MOST_STORED))

    def _append(self, loaded: LoadedPlan) -> None:
        for _, target in (x for section in loaded.plan.sections for x in section.relocations):
            if isinstance(target, np.ndarray):
                weights.keep_resident(target)
        self.loaded, self._count = [*self.loaded[1 - MOST_VARIANTS :], loaded], self._count + 1
        # Plans share packed weights. Starting afresh lets those of dropped plans go in time.
        if self._compiler and not self._count % MOST_VARIANTS:
            self._compiler.forget_weights()

    def _new_compiler(self) -> Compiler:
        with uninterrupted():
            from ..compiler import Compiler

        return Compiler(self._options)
