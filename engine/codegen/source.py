"""The text of a generated kernel, and the numbers that it takes from its block."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from ...graph.symbolic import Int


class Source:
    def __init__(self, indent: int = 1) -> None:
        self.lines: list[str] = []
        self.numbers: dict[str, Int] = {}
        #: The variable that holds each thing which has been computed in this block or around it.
        self.names: ChainMap[Any, str] = ChainMap()
        self._indent, self._serials = indent, itertools.count()

    def number(self, name: str, number: Int) -> str:
        """An expression for `number`. It is an argument, so that one kernel serves all sizes."""
        self.numbers[name] = number
        return name

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    def new_name(self, stem: str = "v") -> str:
        return f"{stem}{next(self._serials)}"

    def let(self, code: str, stem: str = "v") -> str:
        """A new variable that holds `code`."""
        self.line(f"{(name := self.new_name(stem))} = {code}")
        return name

    @contextlib.contextmanager
    def nested_names(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent, count = self._indent + 1, len(self.lines)
        with self.nested_names():
            yield
        if len(self.lines) == count:
            self.line("pass")
        self._indent -= 1
