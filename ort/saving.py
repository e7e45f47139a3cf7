"""Saves the optimised model that `SessionOptions.optimized_model_filepath` asks for."""

from __future__ import annotations

import os
from collections.abc import Collection
from types import ModuleType

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from ..base.block_sizes import BLOCK_SIZE_KEY
from ..errors import ModelError
from ..graph.onnx_import.format.blocks import BLOCKED
from ..graph.onnx_import.format.protobuf import messages_in
from .delegation import real_session
from .installation import real_extension
from .options import SessionOptions
from .providers import CPU_PROVIDER
from .sources import with_initializers


def save_optimized(
    source: object, options: SessionOptions, disabled: Collection[str], block_size: int | None
) -> None:
    """Saves the model as ONNX Runtime optimises it, which its tools rely on, or else as it is.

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


def _block_size_of(real: ModuleType) -> int | None:
    """Returns ONNX Runtime's block size on this CPU, to which it pads an image's 4 channels."""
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
