"""`tl.load`: makes the executable of an ONNX model or a PyTorch module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..base.selection import Selection
from ..errors import InputError
from ..pickles import AS_PICKLED, TorchCall
from .models.executable import ModelExecutable
from .models.frontend import ModelFrontend
from .models.sources import is_pytorchs, resolved
from .variants import Options


def load(
    model: Any,
    *,
    example: Any = None,
    outputs: Sequence[str] | None = None,
    ops: Mapping[str, Callable[..., Any]] | None = None,
    external_data: Mapping[str, Any] | None = None,
    name: str | None = None,
    block_size: int | None = None,
    **options: Any,
) -> ModelExecutable:
    """Loads an ONNX model or a PyTorch module as an `Executable`.

    Loading compiles nothing: the first call does, or `Executable.compile`.

    Parameters
    ----------
    model : str, path, bytes, file or object
        An ONNX model as a path, `hf://owner/repo[@revision]/file`, an open file, bytes or a
        `ModelProto`. Or PyTorch's `Module`, `ExportedProgram` or `ONNXProgram`.
    example : tuple or dict, optional
        For a PyTorch module: the arguments of one call, by position or by name.
    outputs : list of str, optional
        The tensors to return, intermediate ones too. Only what they need is computed.
    ops : dict, optional
        Maps "domain::OpType" to a kernel, which gets a node's inputs by position and its
        attributes by name.
    external_data : dict, optional
        Maps the names of the model's data files to their bytes.
    name : str, optional
        The model's name in messages and reports.
    block_size : int, optional
        For a model that ONNX Runtime has saved with its channels in blocks: 8 if that was on x86
        without AVX-512, and otherwise 16.
    **options
        The options of `jit`, such as `device` and `threads`.

    Returns
    -------
    Executable
        It takes the model's inputs by position or by name.

    Raises
    ------
    InputError
        If an argument or an option is not valid.
    ModelError
        If the model cannot be read, or breaks the rules of ONNX.
    UnsupportedError
        If the model has operators without kernels, or PyTorch cannot export it.

    Examples
    --------
    >>> encoder = tl.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")  # doctest: +SKIP
    >>> [port.name for port in encoder.inputs]  # doctest: +SKIP
    ['input_ids', 'attention_mask', 'token_type_ids']
    """
    parsed = Options.parse(options)
    if not isinstance(name, str | None):
        raise InputError(f"name=: expected a string, got {name!r}")
    if is_pytorchs(model):
        from .pytorch.export import converted

        if outputs is not None:
            raise InputError("outputs=: expected an ONNX model; a module gives what it returns")
        name = name or type(model).__name__
        model, example = converted(model, example)
    elif not isinstance(example, TorchCall | None):
        raise InputError(f"example=: expected a PyTorch module, got {type(model).__name__}")
    kernels, files = ({} if given is None else given for given in (ops, external_data))
    is_pickled = block_size is AS_PICKLED
    selection = Selection.of(outputs)
    frontend = ModelFrontend(
        resolved(model), kernels, name, files, selection, None if is_pickled else block_size
    )
    if not is_pickled:
        frontend.require_block_size()
    if example is None:
        return _executable(frontend, parsed)
    from .pytorch.executable import TorchModel

    return TorchModel(frontend, parsed, _executable, example)


def _executable(frontend: ModelFrontend, options: Options) -> ModelExecutable:
    if frontend.is_numeric:
        return ModelExecutable(frontend, options, _executable)
    from .models.encoded import EncodedModel

    return EncodedModel(frontend, options, _executable)
