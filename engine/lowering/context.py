"""What all the graphs of one variant are lowered with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..tasks.steps import Task
from .constants import Constants

if TYPE_CHECKING:
    from .probes import Probe


@dataclass(frozen=True)
class LoweringContext:
    debug: bool
    constants: Constants
    #: The GPU that the caller's stream belongs to.
    stream_device: str | None = None
    probes: Sequence[Probe] = ()
    #: Whether results are searched for NaN, which stale bytes must then not hold.
    checks_finite: bool = False
    #: Whether parts of a concatenation may be written straight into its result.
    embeds: bool = False
    threads: int = 1
    #: Whether a GPU may round the float32 operands of products to 10 bits of mantissa.
    allows_tf32: bool = False
    #: Makes one task of a loop, where it can.
    whole_loop: Callable[..., Task | None] | None = None
    #: Of users' kernels, which often stand many times in one graph.
    fingerprints: dict[tuple[object, object], tuple[str, bool]] = field(default_factory=dict)
