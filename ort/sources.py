"""A session's model as a `ModelProto`, with the changes that its options or outputs need."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import numpy_helper

from ..base.messages import describe
from ..base.selection import Selection
from ..engine.models.frontend import ModelFrontend
from ..engine.store.models import ModelFiles
from ..errors import InputError, ModelError
from ..graph.onnx_import.format.protobuf import dtype_of, messages_in, parse_model, read_tensor
from .inference import inferred_infos
from .options import SessionOptions


def with_initializers(source: object, options: SessionOptions) -> onnx.ModelProto:
    """Returns a `ModelProto` that holds the options' initializers, and all external data."""
    files, model = ModelFiles(source, None, options._files, Selection()), onnx.ModelProto()
    model.CopyFrom(parse_model(files.contents, files.name))
    tensors = list(_initializers(model))
    if unknown := set(options._external).difference(name for name, _ in tensors):
        raise ModelError(f"{files.name}: it has no initializers named {sorted(unknown)}")
    for name, tensor in tensors:
        location = f'initializer "{name}"'
        if name in options._initializers:
            array = options._initializers[name].numpy()
            expected = describe(dtype_of(tensor.data_type, location), tensor.dims)
            if (came := describe(array.dtype, array.shape)) != expected:
                raise InputError(f"{location}: expected {expected}, got {came}")
        elif tensor.data_location == tensor.EXTERNAL:
            array = read_tensor(tensor, files)
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    files.confirm()
    return model


def _initializers(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yields each initializer's name and tensor, with those of subgraphs and Constant nodes."""
    for graph in messages_in(model.graph, "GraphProto"):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in (node for node in graph.node if node.op_type == "Constant" and node.output):
            yield from ((node.output[0], x.t) for x in node.attribute if x.HasField("t"))


def with_output_types(model: onnx.ModelProto, frontend: ModelFrontend) -> onnx.ModelProto:
    """Makes the outputs of a `ModelProto` declare what ONNX infers of them."""
    for info, inferred in zip(model.graph.output, inferred_infos(frontend), strict=True):
        info.type.CopyFrom(inferred.type)
    return model
