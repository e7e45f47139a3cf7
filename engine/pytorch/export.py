"""PyTorch's modules and programs as ONNX models, by PyTorch's own exporter."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from ...errors import InputError, UnsupportedError
from ...pickles import TorchCall


def converted(source: Any, example: Any, free: Any = None) -> tuple[Any, TorchCall]:
    """Returns the `ModelProto` of a module or an exported program, and how it is called.

    Every size of a module's `example` may vary, where its code allows that. `free` narrows this to
    some, as `dynamic_shapes` does for `torch.export`.
    """
    name = type(source).__name__
    if isinstance(source, torch.nn.Module) == (example is None):
        raise InputError(
            f"example=: expected the arguments of one call of {name}, such as (torch.ones(1, 3),)"
            if example is None
            else f"example=: expected it only with a PyTorch module, got an {name}"
        )
    with _exporting(name):
        if isinstance(source, torch.nn.Module):
            source = _exported(source, example, free)
        if isinstance(source, torch.export.ExportedProgram):
            # The engine's rewrites cover those of the exporter's optimiser, in less time.
            source = torch.onnx.export(source, optimize=False, verbose=False)
        proto = source.model_proto
        return proto, _call_of(source.exported_program, proto)


@contextlib.contextmanager
def _exporting(name: str) -> Iterator[None]:
    """Silences the exporter's logs and warnings, and turns its failure into `UnsupportedError`."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        # Otherwise attention is traced with other strides than the exporter then gives it.
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH):
            yield
    except (InputError, UnsupportedError):
        raise
    except Exception as error:  # PyTorch's classes have no other base.
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        reason = re.sub(r"\x1b\[\d+m", "", str(cause)).strip().partition("\n")[0]
        is_missing = isinstance(cause, ImportError)
        advice = "; install the extra thunkline[torch]" if is_missing else ""
        raise UnsupportedError(f"PyTorch cannot export {name}: {reason}{advice}") from error
    finally:
        logger.setLevel(level)


def _exported(module: Any, example: Any, free: Any) -> Any:
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    else:
        args, kwargs = tuple(example) if isinstance(example, tuple | list) else (example,), {}
    shapes = torch.export.ShapesCollection()

    def traced(item: Any) -> Any:
        if hasattr(item, "__array__") and not isinstance(item, float):
            # A tensor that is given twice would be taken to be the same in every call.
            item = torch.as_tensor(item).detach()
            shapes[item] = dict.fromkeys(range(item.ndim), torch.export.Dim.AUTO)
        return item

    args, kwargs = pytree.tree_map(traced, (args, kwargs))
    free = shapes.dynamic_shapes(module, args, kwargs) if free is None else free
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        # Without this, a size that is 1 in the example would have to be 1 in every call.
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):
            return torch.export.export(module, args, kwargs, dynamic_shapes=free, strict=False)
    finally:
        for part, mode in modes.items():
            part.training = mode


def _call_of(program: Any, proto: Any) -> TorchCall:
    if program is None:
        arguments, results = (
            (torch.Tensor,) * len(x) for x in (proto.graph.input, proto.graph.output)
        )
        return TorchCall((arguments, {}), results if results[1:] else torch.Tensor, None)
    signature, kinds = program.graph_signature, torch.export.graph_signature
    outputs = [x for x in signature.output_specs if x.kind != kinds.OutputKind.TOKEN]
    if changed := [x.target for x in outputs if x.kind != kinds.OutputKind.USER_OUTPUT]:
        raise UnsupportedError(
            f"the module changes {', '.join(changed)} in place, which a loaded model cannot; "
            'use torch.compile(module, backend="thunkline")'
        )
    inputs = [x for x in signature.input_specs if x.kind == kinds.InputKind.USER_INPUT]
    markers = {
        kinds.TensorArgument: torch.Tensor,
        kinds.SymIntArgument: int,
        kinds.SymFloatArgument: float,
        kinds.SymBoolArgument: bool,
    }

    def template(specs: Any, structure: Any) -> Any:
        leaves = [markers.get(type(x.arg)) or x.arg.value for x in specs]
        return pytree.tree_unflatten(leaves, structure)

    guards = getattr(getattr(program.module(), "_guards_fn", None), "forward", None)
    structures = program.call_spec
    return TorchCall(
        template(inputs, structures.in_spec),
        template(outputs, structures.out_spec),
        # Without its wrapper for Dynamo, which no pickle takes.
        guards and inspect.getclosurevars(guards).nonlocals.get("func", guards),
    )
