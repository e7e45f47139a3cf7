"""Opens pickles of format 1, which name `_rebuild` here, so it never moves.

They hold the engine's own objects, as they were at the time. Those are read as plain records, from
which the public call that made them is recovered.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

from ..descriptors import AtMost, Descriptor, Port
from ..errors import UnsupportedError
from ..graph.onnx_import.format.source import (
    Definition,
    FunctionBody,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from ..graph.onnx_import.format.writer import as_load_arguments
from ..pickles import public, require_python

_PACKAGE = __name__.partition(".")[0]
_PUBLIC_MODULES = {"", "errors", "onnx_backend", "ops", "ort"}
# Public names, by the module that defined them.
_PUBLIC_NAMES = {
    "engine.api": {"Kernel", "host_task", "jit", "kernel", "load"},
    "engine.cuda.arrays": {"pinned_empty"},
    "engine.cuda.ranges": {"copy_ranges"},
    "engine.executable": {"Executable"},
    "engine.packing": {"pack_offsets"},
    "graph.tracing.descriptors": {"Tiling", "at_most", "desc", "like"},
}
_KERNEL_DECLARATIONS = (
    *("outputs", "inplace", "launch", "tiling", "workspace"),
    *("zeroed", "optional", "constants", "formats"),
)


def _rebuild(version: str, payload: bytes) -> Any:
    require_python(version.rpartition(" ")[2])
    make, arguments = _Unpickler(io.BytesIO(payload)).load()
    return _CONSTRUCTORS[make.__name__.rpartition(".")[2]](*arguments)


class _Record(types.SimpleNamespace):
    """An object of a class that was not public: its attributes, and no behaviour."""

    def __new__(cls, *arguments: Any) -> _Record:
        return super().__new__(cls)

    def __init__(self, *arguments: Any) -> None:
        raise UnsupportedError(
            f"a pickle uses {type(self).__name__}, which was not public; "
            "make the object again from its function or model"
        )

    __hash__ = object.__hash__  # type: ignore[assignment]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, inner = module.partition(".")
        if package == "cloudpickle" and name in _CLOUDPICKLE_HOOKS:
            return functools.partial(_CLOUDPICKLE_HOOKS[name], super().find_class(module, name))
        if package != _PACKAGE or inner in _PUBLIC_MODULES:
            return super().find_class(module, name)
        if name in _PUBLIC_NAMES.get(inner, ()):
            return public(name)
        return _REPLACEMENTS.get(f"{inner}.{name}") or _record_class(f"{inner}.{name}")


@functools.cache
def _record_class(name: str) -> type[_Record]:
    return type(name, (_Record,), {})


def _executable(frontend: Callable[..., Any], options: Any) -> Any:
    return frontend(**vars(options))


def _onnx_message(kind: str, encoded: bytes) -> object:
    import onnx

    return getattr(onnx, kind).FromString(encoded)


def _function_frontend(function: Any, static: set[str]) -> Callable[..., Any]:
    return functools.partial(public("jit"), function, static=sorted(static))


def _model_frontend(model: Any, kernels: Mapping[str, Any]) -> Callable[..., Any]:
    inputs, outputs = (
        tuple(Port(port.name, port.dtype, port.shape) for port in ports)
        for ports in (model.inputs, model.outputs)
    )
    source = SourceModel(model.name, model.opset, _graph(model.graph), inputs, outputs)
    return functools.partial(public("load"), **as_load_arguments(source), ops=kernels)


def _graph(graph: Any) -> SourceGraph:
    nodes = tuple(map(_node, graph.nodes))
    return SourceGraph(nodes, graph.constants, graph.inputs, graph.outputs)


def _node(node: Any) -> SourceNode:
    attributes = {k: _graph(v) if isinstance(v, _Record) else v for k, v in node.attributes.items()}
    # The node is only written out again, so nothing calls the record of its reader.
    body, definition = node.body, node.definition
    return SourceNode(
        *(node.operator, node.inputs, node.outputs, attributes, node.place),
        body=body and FunctionBody(_graph(body.graph), body.opset),
        definition=definition
        and Definition(definition.proto, definition.version, definition.reader),
    )


def _kernel(spec: Any) -> Any:
    declarations = {name: getattr(spec, name) for name in _KERNEL_DECLARATIONS}
    return public("kernel")(spec.bodies, **declarations)


def _host_task(spec: Any) -> Any:
    function = spec._function if spec._is_foreign else (spec._function,)
    # It held each parameter by name and by position, and another NumPy may not tell the names.
    positions = [item for item in spec._inplace if isinstance(item, int)]
    names = [item for item in spec._inplace if isinstance(item, str)]
    inplace = positions if len(positions) >= len(names) else spec._inplace
    return public("host_task")(*function, outputs=spec._rule, inplace=inplace)


def _import(original: Callable[..., Any], name: str) -> Any:
    package, _, inner = name.partition(".")
    is_private = package == _PACKAGE and inner not in _PUBLIC_MODULES
    return types.ModuleType(name) if is_private else original(name)


def _make_function(original: Callable[..., Any], code: Any, globals_: Any, *rest: Any) -> Any:
    """Unpickles a function. The engine's own ops were stored as bytecode, and become today's."""
    if globals_.get("__name__") == f"{_PACKAGE}.engine.api":
        # The rule of `kernel[grid, block]`, which is now traced as a user's is.
        globals_["__name__"] = "pickled"
    if globals_.get("__name__") != f"{_PACKAGE}.engine.eager":
        return original(code, globals_, *rest)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return vars(forward)["__wrapped__"](*args, **kwargs)

    vars(forward)["is_op"] = code.co_name == "op"
    return forward


def _set_function_state(original: Callable[..., Any], function: Any, state: Any) -> None:
    if (is_op := vars(function).pop("is_op", None)) is None:
        original(function, state)
        return
    module = importlib.import_module(f"{_PACKAGE}.ops" if is_op else _PACKAGE)
    functools.update_wrapper(function, getattr(module, state[1]["__name__"]))


_CLOUDPICKLE_HOOKS: dict[str, Callable[..., Any]] = {
    "subimport": _import,
    "_make_function": _make_function,
    "_function_setstate": _set_function_state,
}
_REPLACEMENTS: dict[str, Any] = {
    "engine.pickling._rebuild": _rebuild,
    "engine.frontends.FunctionFrontend": _function_frontend,
    "engine.frontends.ModelFrontend": _model_frontend,
    "engine.host_tasks.ForeignFunction": lambda library, symbol: (library, symbol),
    "graph.onnx_import.protobuf.message_from": _onnx_message,
    "graph.tracing.descriptors.Descriptor": Descriptor,
    "graph.tracing.descriptors.AtMost": AtMost,
}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "Executable": _executable,
    "Kernel": _kernel,
    "HostTask": _host_task,
}
