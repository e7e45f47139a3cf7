"""A session's model, where its options change it or ask for it to be saved."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ..base.block_sizes import BLOCK_SIZE_KEY
from ..base.messages import describe
from ..base.selection import Selection
from ..engine.api.models import ModelFrontend
from ..engine.store.models import ModelFiles
from ..errors import InputError, ModelError
from ..graph.onnx_import.format.blocks import BLOCKED
from ..graph.onnx_import.format.protobuf import dtype_of, messages_in, parse_model, read_tensor
from .delegation import real_session
from .inference import inferred_infos
from .installation import real_extension
from .options import SessionOptions
from .providers import CPU_PROVIDER


def with_initializers(source: Any, options: SessionOptions) -> Any:
    """A `ModelProto` that holds the options' initializers, and the data of its other ones."""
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


def _initializers(model: Any) -> Iterator[tuple[str, Any]]:
    """Names and tensors, in subgraphs too. ONNX Runtime takes a Constant for an initializer."""
    for graph in messages_in(model.graph, "GraphProto"):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in (node for node in graph.node if node.op_type == "Constant" and node.output):
            yield from ((node.output[0], x.t) for x in node.attribute if x.HasField("t"))


def with_output_types(model: Any, frontend: ModelFrontend) -> Any:
    """Makes the outputs of a `ModelProto` declare what ONNX infers of them."""
    for info, inferred in zip(model.graph.output, inferred_infos(frontend), strict=True):
        info.type.CopyFrom(inferred.type)
    return model


def save_optimized(
    source: Any, options: SessionOptions, disabled: Collection[str], block_size: int | None
) -> None:
    """Saves by ONNX Runtime's optimiser, on which its tools rely, or else the model as it is.

    `block_size` is that of `source`, if it has channels in blocks already.
    """
    path = os.fspath(options.optimized_model_filepath)
    try:
        if real := real_extension():
            if block_size not in (None, own := _block_size_of(real)):
                raise ValueError(f"it has blocks of {block_size}, and this CPU's are of {own}")
            (unprofiled := SessionOptions._copy_of(options)).enable_profiling = False
            real_session(real, source, unprofiled, disabled=disabled)
            block_size = own
        else:
            onnx.save(with_initializers(source, options), path, "protobuf")
        _state_block_size(path, block_size)
    except Exception as error:  # ONNX Runtime's classes have no other base.
        raise ModelError(f"{path}: the optimised model cannot be saved: {error}") from error


def _block_size_of(real: Any) -> int | None:
    """ONNX Runtime's block size on this CPU, to which it rounds up an image's 4 channels."""
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=BLOCKED.removesuffix("::"))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(node.domain, 1)]
    graph = helper.make_graph([node], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    settings = real.SessionOptions()
    settings.intra_op_num_threads = 1
    try:
        session = real.InferenceSession(settings, model, False, False)
        session.initialize_session([CPU_PROVIDER], [{}], set())
    except (real.Fail, real.InvalidGraph, real.NotImplemented):  # It has no blocks on this CPU.
        return None
    return session.run(["y"], {"x": np.zeros((1, 4, 1, 1), np.float32)}, None)[0].shape[1]


def _state_block_size(path: str, size: int | None) -> None:
    """Adds `size` to the metadata of a saved model that has blocks, so that it loads anywhere."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:  # It is in ONNX Runtime's own format.
        return
    domains = {f"{node.domain}::" for node in messages_in(model, "NodeProto")}
    if BLOCKED in domains and all(entry.key != BLOCK_SIZE_KEY for entry in model.metadata_props):
        addition = onnx.ModelProto(metadata_props=[{"key": BLOCK_SIZE_KEY, "value": str(size)}])
        with open(path, "ab") as file:  # Protobuf merges messages that follow each other.
            file.write(addition.SerializeToString())
