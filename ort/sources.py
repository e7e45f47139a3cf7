"""A session's model, where its options change it or ask for it to be saved."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import onnx
from onnx import numpy_helper

from ..descriptors import Selection, describe
from ..engine.api.models import ModelFrontend
from ..engine.store.models import ModelFiles
from ..errors import InputError, ModelError
from ..graph.onnx_import.format.protobuf import dtype_of, parse_model, read_tensor
from .inference import inferred_infos
from .installation import real_extension
from .options import SessionOptions
from .providers import CPU_PROVIDER


def with_initializers(source: Any, options: SessionOptions) -> Any:
    """A `ModelProto` that holds the options' initializers, and the data of its other ones."""
    files, model = ModelFiles(source, None, options._files, Selection()), onnx.ModelProto()
    model.CopyFrom(parse_model(files.contents, files.name))
    for tensor in model.graph.initializer:
        location = f'initializer "{tensor.name}"'
        if tensor.name in options._initializers:
            array = options._initializers[tensor.name].numpy()
            expected = describe(dtype_of(tensor.data_type, location), tensor.dims)
            if (came := describe(array.dtype, array.shape)) != expected:
                raise InputError(f"{location}: expected {expected}, got {came}")
        elif tensor.data_location == tensor.EXTERNAL:
            array = read_tensor(tensor, files)
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def with_output_types(source: Any, options: SessionOptions, frontend: ModelFrontend) -> Any:
    """Like `with_initializers`, and its outputs declare what ONNX infers of them."""
    model = with_initializers(source, options)
    for info, inferred in zip(model.graph.output, inferred_infos(frontend), strict=True):
        info.type.CopyFrom(inferred.type)
    return model


def save_optimized(source: Any, options: SessionOptions, disabled: Iterable[str]) -> None:
    """By ONNX Runtime's optimiser, on which its tools rely. Without that, as the model is."""
    path = os.fspath(options.optimized_model_filepath)
    try:
        if real := real_extension():
            _optimize(real, source, options, disabled)
        else:
            onnx.save(with_initializers(source, options), path, "protobuf")
    except Exception as error:  # ONNX Runtime's classes have no other base.
        raise ModelError(f"{path}: the optimised model cannot be saved: {error}") from error


def _optimize(real: Any, source: Any, options: SessionOptions, disabled: Iterable[str]) -> None:
    settings = real.SessionOptions()
    settings.optimized_model_filepath = os.fspath(options.optimized_model_filepath)
    level = int(options.graph_optimization_level)
    settings.graph_optimization_level = real.GraphOptimizationLevel(level)
    for key, value in options._entries.items():
        settings.add_session_config_entry(key, value)
    is_whole = not (options._files or options._initializers)
    is_path = is_whole and isinstance(source, str | os.PathLike)
    model = os.fspath(source) if is_path else with_initializers(source, options).SerializeToString()
    session = real.InferenceSession(settings, model, is_path, False)
    session.initialize_session([CPU_PROVIDER], [{}], set(disabled))
