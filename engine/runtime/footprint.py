"""What `memory` returns: the bytes that a call needs, known before it runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ...base.device_names import arena_name
from .instances import PlanInstance


class Footprint(Mapping[str, int]):
    """The memory that a call needs, as `Executable.memory` reports it. Print it for a table.

    It maps each device to the bytes of one call's working memory, which `memory_limit` caps.

    Attributes
    ----------
    weights : dict
        The bytes of constants by device, which all calls share.
    outputs : dict
        The bytes of the results by device, which belong to the caller.
    is_complete : bool
        False if more is needed for sizes that only a run can tell.

    Examples
    --------
    >>> footprint = tl.jit(lambda x: x + 1).memory(tl.desc(1000, np.float32))
    >>> footprint.outputs["cpu"], footprint.is_complete
    (4000, True)
    """

    def __init__(self, instance: PlanInstance, bound: Sequence[bool]) -> None:
        plan, registers = instance.plan, instance.evaluate_formulas()
        self.is_complete = all(bound) and not plan.is_data_dependent
        self._working: Counter[str] = Counter()
        persistent: dict[int, int] = {}
        for state in (
            state for state, is_bound in zip(instance.sections, bound, strict=True) if is_bound
        ):
            for arena, size in state.arena_sizes.items():
                self._working[arena_name(arena)] = max(self._working[arena_name(arena)], size)
            persistent |= state.persistent_sizes
        # The persistent buffers that only swaps fill end up as large as those that they swap with.
        persistent |= {key: registers.item(register) for key, register in plan.swapped.items()}
        for allocation, size in persistent.items():
            self._working[arena_name(plan.persistent[allocation])] += size

        self.outputs: dict[str, int] = Counter()
        for output in plan.outputs:
            sizes = [size for size in output.shape_at(registers) if size is not None]
            if output.alias is None and len(sizes) == len(output.shape):
                self.outputs[output.device] += math.prod(sizes) * output.dtype.itemsize
        self.weights: dict[str, int] = Counter(plan.weights)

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
