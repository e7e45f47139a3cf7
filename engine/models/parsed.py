"""A model that has been parsed, which a start with a warm cache does without."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...graph.calls.models import call_model, custom_operators
from ...graph.onnx_import import Model
from ...graph.onnx_import.format.writer import as_load_arguments
from ..store import weights
from ..store.models import Header, ModelFiles


class ParsedModel(Model):
    """A parsed ONNX model, with the header that the cache keeps of it."""

    def __init__(self, files: ModelFiles, kernels: Mapping[str, Callable[..., Any]]) -> None:
        if kernels:  # Their stand-ins get NumPy's operators from this.
            from ...graph import numpy_api  # noqa: F401
        super().__init__(files, custom_operators(kernels, weights.keep), files.selection)
        files.confirm()
        source, traits = self.source, (self.needs_onnx, self.makes_containers, self.makes_strings)
        ports = self.inputs, self.outputs, source.initializers
        self.header = Header(*ports, source.metadata, *traits, source.block_sizes)

    def store(self, files: ModelFiles) -> None:
        # Protobuf reads names that are not UTF-8, and refuses to write them.
        with contextlib.suppress(TypeError, ValueError):
            if files.content:
                arguments = self.load_arguments()
                # Elements of less than a byte have been packed again, outside the cache.
                tensors = {name: files.keep(x) for name, x in arguments["external_data"].items()}
                files.store(self.header, arguments["model"], tensors)

    def load_arguments(self) -> dict[str, Any]:
        return as_load_arguments(self.source)

    def inline(self, arguments: Sequence[Any]) -> Any:
        return call_model(self, arguments)
