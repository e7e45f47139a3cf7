"""Which of a model's tensors a call gives and takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import InputError


class Selection(NamedTuple):
    """A cut of a model: the tensors that it gives, and the initializers that it takes as inputs."""

    #: None stands for those that it declares.
    outputs: tuple[str, ...] | None = None
    overridden: tuple[str, ...] = ()

    @staticmethod
    def of(outputs: Sequence[str] | None) -> Selection:
        """Returns the selection for a user's `outputs=`, or raises `InputError`."""
        if outputs is None:
            return Selection()
        is_list = isinstance(outputs, list | tuple) and all(isinstance(x, str) for x in outputs)
        if not (is_list and 0 < len(outputs) == len(set(outputs))):
            raise InputError(f"outputs=: expected a list of different names, got {outputs!r}")
        return Selection(tuple(outputs))
