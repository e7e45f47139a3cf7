"""What selects a call's variant, besides the dtypes, ranks and guards that compiled code checks."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...base import tree
from ...base.device_names import CPU
from ...base.tree import Tree
from ..devices.interface import DeviceArgument

# Well above the variants that are kept. A signature that is forgotten only compiles again.
_MOST_SIGNATURES = 1024


class Residency(NamedTuple):
    """Where each input of a call lies, and each array of its `out=`."""

    inputs: tuple[str, ...]
    out: Tree
    out_devices: tuple[str, ...]

    @staticmethod
    def of(
        leaves: Sequence[object], out: Tree = None, targets: Sequence[object] = ()
    ) -> Residency | None:
        """Returns where a call's arrays lie, or None if all are on the host."""
        residency = Residency(_devices(leaves), out, _devices(targets))
        return residency if residency.first_accelerator else None

    @property
    def first_accelerator(self) -> str | None:
        return next((device for device in self.inputs + self.out_devices if device != CPU), None)

    def output_devices(self, result: Tree, aliases: Mapping[int, int], count: int) -> list[str]:
        given = self.out_devices and tree.leaves_like(
            result, tree.unflatten(self.out, iter(self.out_devices))
        )
        if given and all(isinstance(device, str) for device in given):
            return given
        default = next((device for device in self.inputs if device != CPU), CPU)
        return [self.inputs[aliases[i]] if i in aliases else default for i in range(count)]


def _devices(items: Sequence[object]) -> tuple[str, ...]:
    return tuple([item.device if type(item) is DeviceArgument else CPU for item in items])


class CallSignature(NamedTuple):
    """A call's structure, static values and devices."""

    #: The structure of the arguments, with their static values. None if they are all
    #: arrays and numbers, passed by position.
    structure: Tree = None
    residency: Residency | None = None


#: The signature of the fastest calls, which compiled code takes with no help from Python.
FLAT = CallSignature()


class Signatures:
    """Interns recent signatures, since compiled code compares them by identity."""

    def __init__(self) -> None:
        self._known: dict[CallSignature, CallSignature] = {}

    def intern(self, structure: Tree, residency: Residency | None = None) -> CallSignature:
        if structure is None and residency is None:
            return FLAT
        signature = CallSignature(structure, residency)
        found = self._known.setdefault(signature, signature)
        if len(self._known) > _MOST_SIGNATURES:
            with contextlib.suppress(KeyError, RuntimeError):  # Another thread is doing the same.
                del self._known[next(iter(self._known))]
        return found
