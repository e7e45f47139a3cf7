"""Which of a model's inputs are its state, and the sizes with which they begin."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ...descriptors import Port
from ...errors import InputError
from ...graph.state_table import Usage

# As in "past_key_values.0.key", which "present.0.key" replaces.
_PREFIX = re.compile(r"^(past|present)(_key_values?(?=[._]))?")


def find_pairs(given: object, inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """Returns the output that replaces each input of the state, in the order of the inputs."""
    takes, gives = [port.name for port in inputs], [port.name for port in outputs]
    if given is None:
        given = _by_name(takes, gives)
        if not given:
            raise InputError(
                'stateful: no input "past*" has an output "present*"; '
                f"give pairs= of some of the inputs {takes} and the outputs {gives}"
            )
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"pairs: expected a dict from inputs to outputs, got {given!r:.60}")
    for role, names, known in ("inputs", given, takes), ("outputs", given.values(), gives):
        if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
            raise InputError(f"pairs: expected some of the {role} {known}, got {unknown}")
    return {name: given[name] for name in takes if name in given}


def _by_name(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    presents = {_PREFIX.sub("", name): name for name in outputs if name.startswith("present")}
    pairs = {}
    for name in inputs:
        if name.startswith("past"):
            exact = name.replace("past", "present", 1)
            if found := exact if exact in outputs else presents.get(_PREFIX.sub("", name)):
                pairs[name] = found
    return pairs


def sizes_from_feeds(
    port: Port, feeds: Sequence[tuple[Port, np.ndarray]], empty: Sequence[int] = ()
) -> list[int | None]:
    """Returns a state's initial sizes, with None for those unknown and 0 for the `empty` axes.

    A free size is that of the feeds' axis with the same name. If there is just one, it may also be
    the batch, which is the first axis of a feed.
    """
    if port.shape is None:
        raise _needs_first_value(port, "its rank")
    named: dict[int | str | None, int] = {}
    batch = None
    for feed, array in reversed(feeds):
        named |= {n: size for n, size in zip(feed.shape or (), array.shape, strict=False) if n}
        if feed.shape and not isinstance(feed.shape[0], int):
            batch = array.shape[0]
    free = [a for a, size in enumerate(port.shape) if not isinstance(size, int) and a not in empty]
    sizes: list[int | None] = [size if isinstance(size, int) else 0 for size in port.shape]
    for axis in free:
        sizes[axis] = named.get(port.shape[axis], batch if len(free) == 1 else None)
    return sizes


def first_shape(
    port: Port, feeds: Sequence[tuple[Port, np.ndarray]], usage: Usage
) -> tuple[int, ...]:
    sizes = sizes_from_feeds(port, feeds, usage.growing)
    if None in sizes and usage.is_read:
        raise _needs_first_value(port, f"the size of axis {sizes.index(None)}")
    return tuple(size or 0 for size in sizes)


def _needs_first_value(port: Port, what: str) -> InputError:
    return InputError(
        f'state "{port.name}" is {port}, and neither the model nor the feeds tell {what}; '
        "give its first value to reset()"
    )
