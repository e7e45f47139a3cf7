"""The state of a model's random operators, which lasts from the load through all calls."""

from __future__ import annotations

import secrets

import numpy as np


class RandomStream:
    """The position of one node's random generator. Calling the stream returns its address."""

    def __init__(self, name: str, seed: float | None) -> None:
        self.key = name, seed
        entropy = secrets.randbits(64) if seed is None else int(np.float64(seed).view(np.uint64))
        self._position = np.random.SeedSequence(entropy).generate_state(1, np.uint64)

    def __call__(self) -> int:
        return self._position.ctypes.data

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a copy of a random stream would repeat its numbers")


class RandomStreams(dict[tuple[str, float | None], RandomStream]):
    """The random streams of one loaded model, by the keys under which a stored plan names them."""

    def __missing__(self, key: tuple[str, float | None]) -> RandomStream:
        return self.setdefault(key, RandomStream(*key))
