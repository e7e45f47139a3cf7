"""`tl.load`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...descriptors import Selection
from ...errors import InputError
from ...pickles import AS_PICKLED
from ..variants import Options
from .executable import Executable, for_model
from .models import ModelFrontend


def load(
    model: Any,
    *,
    outputs: Sequence[str] | None = None,
    ops: Mapping[str, Callable[..., Any]] | None = None,
    external_data: Mapping[str, Any] | None = None,
    name: str | None = None,
    block_size: int | None = None,
    **options: Any,
) -> Executable:
    """Makes an `Executable` from an ONNX path, bytes or `ModelProto`. The options are `jit`'s.

    `outputs` names the tensors to give, intermediate ones too. Only what they need is computed.
    `ops` maps "domain::OpType" to a kernel, which gets a node's inputs by position and its
    attributes by name. `external_data` maps the names of the model's data files to their bytes.
    `name` stands for the model in messages and reports. `block_size` is for a model that ONNX
    Runtime has saved with its channels in blocks: 8 if that was on x86 without AVX-512, else 16.
    """
    parsed = Options.parse(options)
    if not isinstance(name, str | None):
        raise InputError(f"name=: expected a string, got {name!r}")
    kernels, files = ({} if given is None else given for given in (ops, external_data))
    is_pickled = block_size is AS_PICKLED
    frontend = ModelFrontend(
        model, kernels, name, files, Selection.of(outputs), None if is_pickled else block_size
    )
    if not is_pickled:
        frontend.require_block_size()
    return for_model(frontend, parsed)
