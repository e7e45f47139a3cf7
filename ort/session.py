"""`InferenceSession`, and its ways to run."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, cast

from ..base.abi import MOST_THREADS
from ..base.block_sizes import BLOCK_SIZE_KEY
from ..base.device_names import CPU
from ..engine.loading import load
from ..engine.models.executable import ModelExecutable
from ..engine.models.frontend import ModelFrontend
from ..errors import InputError, ModelError, ThunklineError, UnsupportedError
from . import memory
from .errors import (
    DelegationWarning,
    Fail,
    InvalidArgument,
    also_as,
    as_runtime_errors,
    in_loading,
    in_running,
    library_refusal,
)
from .ignored import ignore
from .metadata import ModelMetadata, NodeArg
from .options import GraphOptimizationLevel, RunOptions, SessionOptions
from .outputs import described_outputs, lacks_declarations
from .providers import CUDA_PROVIDER, Choices, Providers, Settings, paired, usable
from .values import OrtDevice, OrtValue, OrtValueVector, held_by

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from .binding import IOBinding
    from .delegation import Delegate
    from .profiling import Profiler

# A feed of None counts as left out.
_UNUSUAL_FEEDS = frozenset((OrtValue, NoneType))


class InferenceSession:
    """A loaded model, with the interface of `onnxruntime.InferenceSession`.

    A model that Thunkline refuses runs in the real ONNX Runtime, if that is installed, after one
    `DelegationWarning`. Errors are of ONNX Runtime's classes as well as of Thunkline's.

    Parameters
    ----------
    path_or_bytes : str, path or bytes
        An ONNX model.
    sess_options : SessionOptions, optional
    providers : list, optional
        Names such as "CUDAExecutionProvider", or pairs of a name and its options. The first that is
        available is used, and by default the CPU's.
    provider_options : list of dict, optional
        The options of each provider, if `providers` has only names.

    Attributes
    ----------
    executable : Executable
        Thunkline's own object, for `explain` and the like. It is absent or unused if ONNX Runtime
        runs the model.

    Raises
    ------
    ModelError
        If the model cannot be read, or breaks the rules of ONNX.
    UnsupportedError
        If Thunkline refuses the model, and no real ONNX Runtime takes it.

    Examples
    --------
    >>> session = tl.ort.InferenceSession("model.onnx")  # doctest: +SKIP
    >>> [y] = session.run(None, {"x": np.ones((1, 4), np.float32)})  # doctest: +SKIP
    """

    executable: ModelExecutable
    _provider_options: dict[str, dict[str, str]]
    _input_names: dict[str, None]
    _output_names: list[str]
    #: What stands for the optional inputs that a run leaves out.
    _absent: dict[str, None]
    _stream: int | None
    _choices: Choices = ()
    _delegate: Delegate | None = None
    _profiler: Profiler | None = None
    _profiling_start_time_ns = 0

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Settings] | None = None,
        **others: Any,
    ) -> None:
        self._source, self._sess_options = path_or_bytes, SessionOptions._copy_of(sess_options)
        try:
            choices = paired(providers, provider_options)
        except InputError as error:
            # Programs pass a bare name, and ONNX Runtime lets them.
            warnings.warn(f"{error}. The session runs on the CPU.", stacklevel=2)
            choices = []
        self._load(choices, others.get("disabled_optimizers") or ())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model.

        Parameters
        ----------
        output_names : list of str or None
            The outputs to compute, or None for all.
        input_feed : dict
            An array, a nested list or an `OrtValue` for each input, by name.
        run_options : RunOptions, optional

        Returns
        -------
        list
            The outputs on the host, in the order of `output_names` or else of the model.

        Raises
        ------
        InputError
            If an input is missing or does not fit, or the model has no such output.
        """
        names = output_names or self._output_names
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            return self._results(names, input_feed, run_options)
        if not _UNUSUAL_FEEDS.isdisjoint(map(type, input_feed.values())):
            feeds = {name: OrtValue(x)._data for name, x in input_feed.items() if x is not None}
            return [memory.moved(x, CPU) for x in self._awaited(names, feeds, run_options)]
        is_whole = names == self._output_names and input_feed.keys() == self._input_names.keys()
        if not is_whole or run_options or self._profiler or self._stream or self._delegate:
            return self._results(names, input_feed, run_options)
        # By position, which spares a small model a fifth of its time.
        try:
            result = self.executable(*map(input_feed.__getitem__, self._input_names))
        except UnsupportedError:
            return self._results(names, input_feed, run_options)
        except ThunklineError as error:
            also_as(error, *in_running(error))
            raise
        return [*result] if len(names) > 1 else [result]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts a run on another thread, which then calls `callback(results, user_data, error)`.

        `error` is the message of a failed run, and otherwise "".
        """
        self._require_inputs(feeds := dict(input_feed))

        def run() -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except ThunklineError as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        # The pool logs what a function that is added so raises: here, the callback's exception.
        _background(os.getpid()).submit(run).add_done_callback(lambda done: done.result())

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Runs the model from `OrtValue`s to `OrtValue`s, which stay on the GPU of any input."""
        feeds = {name: held_by(value, name) for name, value in input_dict_ort_values.items()}
        names = output_names or self._output_names
        return list(map(self._value, names, self._awaited(names, feeds, run_options)))

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Runs the model, and fills `fetches` with the outputs on their `fetch_devices`."""
        if (len(feed_names), len(fetch_names)) != (len(feeds), len(fetch_devices)):
            error = InputError("expected a value for each feed, and a device for each fetch")
            raise also_as(error, RuntimeError)
        binding = self.io_binding()
        for name, value in zip(feed_names, feeds, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name, device in zip(fetch_names, fetch_devices, strict=True):
            binding.bind_output(name, device._kind, device.device_id())
        for name, value in zip(fetch_names, fetches, strict=False):
            if value.has_value():
                binding.bind_ortvalue_output(name, value)
        self.run_with_iobinding(binding, run_options)
        fetches[:] = binding.get_outputs()

    def io_binding(self) -> IOBinding:
        """Returns a new `IOBinding` for this session."""
        from .binding import IOBinding

        return IOBinding(self)

    @as_runtime_errors
    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Computes the outputs that are bound, and waits for them."""
        if iobinding._session is not self:
            raise also_as(
                InputError("expected a binding of this session, from its io_binding()"), ValueError
            )
        try:
            iobinding._run(run_options)
        except ThunklineError as error:
            if self._delegate or not self._hands_over_after(error):
                raise
            iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(self, *args: Any, **kwargs: Any) -> OrtValue:
        """Returns an empty tensor, as `OrtValue.ortvalue_from_shape_and_type` does."""
        return OrtValue.ortvalue_from_shape_and_type(*args, **kwargs)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Settings] | None = None
    ) -> None:
        """Loads and compiles the model for the first of `providers` that is available."""
        self._load(paired(providers, provider_options), ())

    def get_inputs(self) -> list[NodeArg]:
        """Returns the model's inputs that have no initializer."""
        return (
            self._delegate.inputs[:]
            if self._delegate
            else self._sized(map(NodeArg.of, self.executable.inputs))
        )

    def get_outputs(self) -> list[NodeArg]:
        """Returns the model's outputs. A type or a shape that it does not declare is inferred."""
        return self._delegate.outputs[:] if self._delegate else self._sized(self._described_outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns the model's inputs that have an initializer, which a feed may replace."""
        if self._delegate:
            return self._delegate.initializers[:]
        return self._sized(map(NodeArg.of, self.executable.initializers))

    def get_modelmeta(self) -> ModelMetadata:
        """Returns the model's producer, description and custom entries."""
        if self._delegate:
            return self._delegate.metadata
        return ModelMetadata(**self._frontend.header.metadata)

    def get_providers(self) -> list[str]:
        """Returns the session's execution providers, with the one in use first."""
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns the options of each execution provider, as they were given."""
        return {name: dict(settings) for name, settings in self._provider_options.items()}

    def get_session_options(self) -> SessionOptions:
        """Returns the options that the session was made with."""
        return self._sess_options

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, or "" if profiling is off or has ended."""
        if self._delegate:
            return self._delegate.session.end_profiling()
        if not self._profiler:
            return ""
        self._profiler = None
        return self._save_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        """Returns when profiling began, in nanoseconds since the epoch, or 0 if it is off."""
        return self._profiling_start_time_ns

    enable_fallback = disable_fallback = ignore

    # Packages read these of ONNX Runtime's session, though they are not public.
    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)
    _overridable_initializers = property(get_overridable_initializers)
    _model_meta, _providers = property(get_modelmeta), property(get_providers)

    @property
    def _model_path(self) -> str | None:
        return os.fspath(self._source) if isinstance(self._source, str | os.PathLike) else None

    @property
    def _model_bytes(self) -> bytes | None:
        return self._source if isinstance(self._source, bytes) else None

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state to pickle, under the names of stored pickles, less the profile."""
        state = {name: x for name, x in vars(self).items() if name not in _NOT_PICKLED}
        if self._delegate:
            state.pop("executable", None)
        state["_options"] = state.pop("_sess_options")
        state["_providers"] = state.pop("_provider_options")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sess_options = SessionOptions._copy_of(state.pop("_options"))
        providers = state.pop("_providers")
        vars(self).update(state)
        if "executable" in state:
            self._adopt(self.executable, providers)
        else:
            self._load([*providers.items()], ())

    def _load(self, choices: Choices, disabled_optimizers: Collection[str]) -> None:
        options, self._choices = self._sess_options, choices
        found = usable(choices)
        first, settings = next(iter(found.items()))
        try:
            try:
                executable = self._loaded(
                    f"cuda:{settings['device_id']}" if first == CUDA_PROVIDER else CPU
                )
            except (ModelError, UnsupportedError) as refusal:
                if self._hand_over(refusal):
                    return
                raise
            if options.optimized_model_filepath:
                from .saving import save_optimized

                block_size = executable._frontend.block_size
                save_optimized(self._source, options, disabled_optimizers, block_size)
        except ThunklineError as error:
            also_as(error, *in_loading(error, self._source))
            raise
        self._adopt(executable, found)
        if options.enable_profiling and not self._profiler:
            self._start_profiling(first)
        timed = self._profiler.span("session_initialization") if self._profiler else None
        # If ranks are missing or the guesses do not suit the model, the first run compiles it, and
        # raises what is really wrong.
        with timed or contextlib.nullcontext(), contextlib.suppress(ThunklineError):
            executable.compile()

    def _hand_over(self, refusal: ThunklineError) -> bool:
        """Gives the model to the real ONNX Runtime, if that is installed and loads it."""
        from .delegation import Delegate
        from .installation import real_extension

        try:
            if not (real := real_extension()):
                return False
            delegate = Delegate(real, self._source, self._sess_options, self._choices)
        except Exception:  # Its classes have no other base. Thunkline's error names the cause.
            return False
        if not self._delegate:
            reason = str(refusal).partition("\n")[0]
            warnings.warn(
                f"ONNX Runtime runs this model. {reason}", DelegationWarning, stacklevel=4
            )
        vars(self).update(
            _delegate=delegate,
            _provider_options=delegate.providers,
            _input_names=dict.fromkeys(x.name for x in delegate.inputs),
            _output_names=[x.name for x in delegate.outputs],
            _absent=dict.fromkeys(x.name for x in delegate.inputs if x.type.startswith("optional")),
            _stream=None,
        )
        return True

    def _is_source_unchanged(self) -> bool:
        """Whether the model's file still has the model that was loaded."""
        with contextlib.suppress(ThunklineError):
            return self._loaded(CPU)._frontend._content == self._frontend._content
        return False

    def _loaded(self, device: str) -> ModelExecutable:
        options, source = self._sess_options, self._source
        if options._libraries:
            raise library_refusal(options._libraries[0])
        loaded = functools.partial(
            load,
            external_data=options._files,
            name=self._model_path,
            block_size=cast(Any, options._entries.get(BLOCK_SIZE_KEY)),
            device=device,
            threads=min(max(options.intra_op_num_threads, 0), MOST_THREADS) or None,
            optimize=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        )
        if options._initializers:
            from .sources import with_initializers

            source = with_initializers(source, options)
        executable = loaded(source)
        if lacks_declarations(executable._frontend):
            from .sources import with_initializers, with_output_types

            # The types must be those of this very model, and its file may have been replaced.
            model = with_initializers(source, options)
            return loaded(with_output_types(model, loaded(model)._frontend))
        return executable

    def _adopt(self, executable: ModelExecutable, providers: dict[str, dict[str, str]]) -> None:
        """Changes the session in one step, so that an interrupt leaves the old or the new."""
        optional = (port for port in executable.inputs if port.containers[:1] == ("optional",))
        vars(self).update(
            executable=executable,
            _delegate=None,
            _provider_options=providers,
            _input_names=dict.fromkeys(port.name for port in executable.inputs),
            _output_names=[port.name for port in executable.outputs],
            _absent=dict.fromkeys(port.name for port in optional),
            _stream=int(next(iter(providers.values())).get("user_compute_stream", 0)) or None,
        )

    def _start_profiling(self, provider: str) -> None:
        from .profiling import Profiler

        self._profiler = Profiler(self._sess_options.profile_file_prefix, provider)
        self._profiling_start_time_ns = self._profiler.start_ns
        # A profile that nobody ends is written when its session goes.
        self._save_profile = weakref.finalize(self, self._profiler.save)

    @property
    def _frontend(self) -> ModelFrontend:
        return self.executable._frontend

    @functools.cached_property
    def _described_outputs(self) -> list[NodeArg]:
        return described_outputs(self._frontend)

    def _sized(self, ports: Iterable[NodeArg]) -> list[NodeArg]:
        return [port._with_sizes(self._sess_options._sizes) for port in ports]

    def _value(self, name: str, result: Any) -> OrtValue:
        if self._delegate:
            return OrtValue(result)
        return OrtValue(result, self.executable.outputs[self._output_names.index(name)])

    def _results(
        self, names: Sequence[str], feeds: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        if self._delegate:
            self._require_inputs(feeds)
            return self._delegate.run(names, feeds, options)
        executable = self._selected(names, options)
        try:
            results = self._execute(executable, feeds, None)
        except ThunklineError as error:
            if self._hands_over_after(error):
                return self._results(names, feeds, options)
            if isinstance(feeds, Mapping):
                self._require_inputs(feeds)
            also_as(error, *in_running(error))
            raise
        return [results[name] for name in names]

    def _hands_over_after(self, error: ThunklineError) -> bool:
        """Gives the model to ONNX Runtime if a run's error is a refusal, and says if it did.

        Some refusals come only with the feeds that need a new variant.
        """
        is_refusal = isinstance(error, UnsupportedError) and self._is_source_unchanged()
        return is_refusal and self._hand_over(error)

    def _awaited(
        self, names: Sequence[str], feeds: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        """Runs on feeds that may be on a GPU, where a call does not wait by itself, and waits."""
        if self._delegate:
            return self._results(names, feeds, options)
        if not memory.is_shared_with(self.executable):
            feeds = {name: memory.moved(x, CPU) for name, x in feeds.items()}
        results = self._results(names, feeds, options)
        try:
            self.executable.synchronize()
        except ThunklineError as error:
            also_as(error, *in_running(error))
            raise
        return list(map(memory.adopted, results))

    def _selected(self, names: Collection[str], options: RunOptions | None) -> ModelExecutable:
        """Returns the executable that computes just the outputs `names`, in the model's order."""
        if options and options.terminate:
            raise also_as(
                ThunklineError("the run options say to terminate; set terminate to False"), Fail
            )
        declared = self._output_names
        if names is declared or names == declared:
            return self.executable
        wanted = set(names)
        if unknown := wanted.difference(declared):
            came = next(name for name in names if name in unknown)
            error = InputError(f"expected outputs among {declared}, got {came!r}")
            raise also_as(error, InvalidArgument)
        if len(wanted) == len(declared):
            return self.executable
        return self.executable._with_outputs(sorted(wanted, key=declared.index))

    def _execute(
        self, executable: ModelExecutable, feeds: Mapping[str, Any], out: dict[str, Any] | None
    ) -> dict[str, Any]:
        if self._absent:
            feeds = {**self._absent, **feeds}
        stream = self._stream if self._stream and memory.is_shared_with(executable) else None
        if out is None and not self._profiler:
            return executable.run(feeds, stream=stream)
        executable = executable._overriding(feeds)
        call = _CheckedCall(executable, self._profiler)
        return executable._frontend.run(call, feeds, out, stream)

    def _require_inputs(self, feeds: Mapping[str, Any]) -> None:
        required = [name for name in self._input_names if name not in self._absent]
        if missing := [name for name in required if name not in feeds]:
            message = f"expected inputs {required}, got {list(feeds)}: {missing} are missing"
            raise also_as(
                InputError(f"{self._model_path or 'the model'}: {message}"), ValueError
            ) from None


_NOT_PICKLED = "_profiler", "_save_profile", "_profiling_start_time_ns", "_delegate"


class _CheckedCall:
    """A call of an executable that is profiled if need be, and whose `out=` must fit exactly."""

    def __init__(self, executable: ModelExecutable, profiler: Profiler | None) -> None:
        self._executable = executable
        self._call = functools.partial(profiler.call, executable) if profiler else executable

    def __call__(self, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
        result = self._call(*inputs, out=out, stream=stream)
        if out is not None and result is not out:
            parts, wholes = (x if isinstance(x, tuple) else (x,) for x in (result, out))
            for port, part, whole in zip(self._executable.outputs, parts, wholes, strict=True):
                memory.require_like(port.name, part, whole)
        return result


@functools.cache
def _background(process: int) -> Executor:
    """Returns the threads of `run_async`. Each process has its own, since a fork loses them."""
    from concurrent.futures import ThreadPoolExecutor

    from ..engine.native.cores import available_cores

    return ThreadPoolExecutor(available_cores(), "thunkline.ort")
