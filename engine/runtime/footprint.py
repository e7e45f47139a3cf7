"""What `memory` returns: the bytes that a call needs, known before it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...graph import symbolic as sym
from ..tasks.buffers import arena_name
from .instances import Instance


class Footprint(Mapping[str, int]):
    """The working memory of one call, by device, which is what `memory_limit` caps.

    `weights` are shared by all calls, and `outputs` are the caller's. Unless `is_complete`, more
    is needed for sizes that only the run can tell.
    """

    def __init__(self, instance: Instance, bound: Sequence[bool]) -> None:
        plan, evaluate = instance.plan, instance.evaluator(data_dependent=False)
        self.is_complete = all(bound) and not plan.is_data_dependent
        self._working: Counter[str] = Counter()
        persistent: Counter[str] = Counter()
        for state in (
            state for state, is_bound in zip(instance.sections, bound, strict=True) if is_bound
        ):
            for arena, size in state.arena_sizes.items():
                self._working[arena_name(arena)] = max(self._working[arena_name(arena)], size)
            for allocation, size in state.persistent_sizes.items():
                persistent[arena_name(plan.program.persistent[allocation])] += size
        # The persistent buffers that only swaps fill end up as large as those that they swap with.
        for allocation, number in plan.program.swapped.items():
            if not sym.is_data_dependent(number):
                persistent[arena_name(plan.program.persistent[allocation])] += evaluate(number)
        self._working.update(persistent)

        self.outputs: dict[str, int] = Counter()
        for output in plan.schedule.outputs:
            if output.alias is None and not sym.is_data_dependent(*output.type.shape):
                count = evaluate(sym.product(output.type.shape))
                self.outputs[output.device] += count * output.type.dtype.itemsize
        constants = {
            (x.device, *np.lib.array_utils.byte_bounds(x.buffer.data))
            for step in plan.schedule.listed_steps()
            for x in step.reads
            if x.buffer.data is not None
        }
        self.weights: dict[str, int] = Counter()
        for device, low, high in constants:
            self.weights[device] += high - low

    def __getitem__(self, device: str) -> int:
        return dict(self._working)[device]

    def __iter__(self) -> Iterator[str]:
        return iter(self._working)

    def __len__(self) -> int:
        return len(self._working)

    def __repr__(self) -> str:
        columns = {"working": self._working, "weights": self.weights, "outputs": self.outputs}
        lines = [f"{'bytes':<8}" + "".join(f"{title:>16}" for title in columns)]
        for device in dict.fromkeys(device for column in columns.values() for device in column):
            lines.append(f"{device:<8}" + "".join(f"{c[device]:>16,}" for c in columns.values()))
        if not self.is_complete:
            lines.append("and more for the sizes that only a run can tell")
        return "\n".join(lines)
