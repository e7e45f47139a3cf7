"""`Executable`: the object that users call, and the path of a call into compiled code."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy._core.umath import _extobj_contextvar
from numpy.lib.stride_tricks import as_strided

from ...base import tree
from ...base.abi import MOST_READ_ELEMENTS, Request, Status
from ...base.messages import needs_value
from ...base.system import return_free_memory
from ...descriptors import Descriptor, Port
from ...errors import InputError, OutOfMemoryError, ThunklineError, UnsupportedError
from ...graph.tracing.active import RECORDERS, is_tracing
from ...pickles import PublicCall
from ..devices.interface import DeviceArgument
from ..devices.registry import device_argument
from ..native import loader
from ..native.cores import available_cores
from ..plan.loading import LoadedPlan
from ..plan.signature import FLAT, CallSignature, Residency, Signatures
from ..runtime import validation
from ..runtime.async_calls import AsyncCalls, Enter, stand_ins
from ..runtime.footprint import Footprint
from ..runtime.frames import Frame
from ..runtime.instances import PlanInstance
from ..variants import Options, is_verified
from .frontends import Frontend
from .plans import Plans
from .results import as_target, finish

if TYPE_CHECKING:
    from ..reports.explanation import Explanation
    from ..reports.profile import Profile
    from .stateful import Stateful

_BIND_ONLY = Request.BIND_ONLY | Request.VALIDATED

#: An executable, with the positional and the named inputs of a call of it.
RoutedCall = tuple["Executable", Sequence[Any], Mapping[str, Any]]

#: Gives an object that stands for what `np.errstate` has set.
error_state = _extobj_contextvar.get


class Executable:
    """A compiled function or model, which `tl.jit` and `tl.load` return.

    It compiles a variant for each combination of dtypes and ranks. A new size compiles nothing,
    unless it decides a rank or a branch. Any number of threads may call it at once. It can be
    pickled, and as a context manager it closes itself.

    Examples
    --------
    >>> double = tl.jit(lambda x: 2 * x)
    >>> isinstance(double, tl.Executable)
    True
    >>> double(np.arange(3))
    array([0, 2, 4])
    """

    def __init__(self, frontend: Frontend, options: Options) -> None:
        self._threads = operator.index(options.threads or available_cores())
        self._frontend, self._options = frontend, options
        self._plans = Plans(replace(options, threads=self._threads))
        # Idle frames. Popping and appending are atomic, so taking one needs no lock.
        self._frames: list[Frame] = []
        self._closed = False
        #: If set, compiled code takes a call unaided only while `error_state()` gives this object.
        self._error_state: object = None
        self._signatures = Signatures()
        #: Executables that are trimmed and closed with this one: cuts of a model, or regions.
        self._siblings: dict[Hashable, Executable] = {}
        new_frame = functools.partial(Frame, self._threads, options.memory_limit)
        self._async_calls = AsyncCalls(new_frame, self._signatures)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The name, dtype and shape of each input; for a function, in its latest trace."""
        return self._frontend.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The name, dtype and shape of each output; for a function, in its latest trace."""
        return self._frontend.outputs

    @property
    def initializers(self) -> tuple[Port, ...]:
        """A model's inputs that have a default value. A call may override them by name."""
        return self._frontend.initializers

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Runs the function or the model, and compiles it first if need be.

        A call with results on a GPU returns without waiting for them.

        Parameters
        ----------
        *inputs, **named
            The function's arguments, or the model's inputs.
        out : array or a structure of arrays, optional
            Receives the result, whose structure, dtypes and shapes it must have.
        stream : int or stream object, optional
            The CUDA stream to run on. By default it is that of the first device array.

        Returns
        -------
        object
            What the function returns; a model's one output, or a tuple of several; or `out`.

        Raises
        ------
        InputError
            If an input or `out` has the wrong name, dtype, rank or size.
        OutOfMemoryError
            If the system or `memory_limit` refuses the memory.

        Examples
        --------
        >>> y = np.empty(2)
        >>> tl.jit(lambda x: x + 1)(np.zeros(2), out=y) is y
        True
        """
        state = self._error_state
        if named or RECORDERS or (state and state is not error_state()):
            return self._call_in_python(inputs, named, out, stream)
        frames, result = self._frames, None
        try:
            frame = frames.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            result = frame.enter(inputs, out, FLAT) if stream is None else []
            if type(result) is not list:
                return result
            if result:
                is_list = len(result) == 2
                return list(result[0]) if is_list else finish(frame, inputs, result[0], out)
            if type(result := self._async_calls.enter(inputs, out, stream)) is not list:
                return result
            call: Callable[..., Any] = self._call_in_python
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._frontend.name}: {error}") from error
        except BaseException as error:
            frame.abandon()
            if not (result and (retry := self._second_try(frame, error, inputs))):
                raise
            call = retry
        finally:
            frames.append(frame)
        return call(inputs, named, out, stream)

    def _call_in_python(
        self, inputs: tuple[Any, ...], named: Mapping[str, Any], out: Any, stream: object
    ) -> Any:
        """Makes a call that the compiled entry point cannot take without Python's help."""
        if RECORDERS and is_tracing():
            return self._inline(inputs, named, out)
        frames, frame = self._frames, self._take_frame()
        try:
            return self._call(frame, self._enter, inputs, named, out, stream)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._frontend.name}: {error}") from error
        except BaseException:
            frame.abandon()
            raise
        finally:
            frames.append(frame)

    def _second_try(
        self, frame: Frame, error: BaseException, inputs: tuple[Any, ...]
    ) -> Callable[[Any, Any, Any, Any], Any] | None:
        """Returns another way to make a call whose native run has failed, or None."""
        return None

    def run(
        self, feeds: Mapping[str, Any], *, out: Any = None, stream: Any = None
    ) -> dict[str, np.ndarray]:
        """Runs the function or the model on inputs by name, and returns its outputs by name.

        Parameters
        ----------
        feeds : dict
            A value for each input, by name.
        out : dict, optional
            An array to receive each output, by name.
        stream : int or stream object, optional
            The CUDA stream to run on.

        Returns
        -------
        dict
            The outputs by name. A function's single result is called "output".

        Raises
        ------
        InputError
            If an input is missing or unknown, or has the wrong dtype, rank or size.

        Examples
        --------
        >>> tl.jit(lambda x: x + 1).run({"x": np.zeros(2)})
        {'output': array([1., 1.])}
        """
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InputError(f"run: expected a dict of inputs by name, got {type(feeds).__name__}")
        return self._run_by_name(feeds, out, stream)

    def _run_by_name(self, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        raise NotImplementedError

    def stateful(self, pairs: Mapping[str, str] | None = None) -> Stateful:
        """Returns an object that keeps a model's state between calls, such as a key-value cache.

        Any number of such objects share the model.

        Parameters
        ----------
        pairs : dict, optional
            Maps each input of the state to the output that replaces it. By default, each input
            "past*" is paired with its output "present*".

        Returns
        -------
        Stateful

        Raises
        ------
        InputError
            If `pairs` names what the model lacks, or the default finds no pair.
        UnsupportedError
            For a function, or a model that has strings, sequences or maps.

        Examples
        --------
        >>> chat = tl.load("decoder.onnx").stateful()  # doctest: +SKIP
        >>> logits = chat.run({"input_ids": np.array([[1, 15]])})["logits"]  # doctest: +SKIP
        """
        raise UnsupportedError(
            f"stateful: {self._frontend.name} is a function, which can update its arguments "
            "in place; pass it the state as an array"
        )

    def compile(self, /, *inputs: Any, **named: Any) -> None:
        """Compiles ahead of the first call, and fills the cache. Nothing runs.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call, with a `tl.desc` in place of any array. A model that declares
            the ranks of its inputs needs none.

        Raises
        ------
        InputError
            If the inputs do not fit, or one whose value decides a size is only a descriptor.

        Examples
        --------
        >>> tl.jit(lambda x: x + 1).compile(tl.desc((8, 3), np.float32))
        """
        target, args, kwargs = self._routed(inputs, named)
        if args or kwargs or not (guesses := self._frontend.guesses()):
            target._bind(args, kwargs)
            return
        frame = self._new_frame()
        # Guessed sizes may fail the checks of a plan that is right for real ones.
        try:
            self._enter(frame, FLAT, guesses, tuple(map(_placeholder, guesses)), None, _BIND_ONLY)
        except ThunklineError:
            if frame.status is not Status.CHECK_FAILED:
                raise

    def explain(self, /, *inputs: Any, **named: Any) -> Explanation:
        """Reports the tasks, fusions, copies and working memory of a call. Nothing runs.

        For a function it also shows which lines are native, and why the others are not.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call, with a `tl.desc` in place of any array.

        Returns
        -------
        Explanation
            Print it, or show it in a notebook.

        Raises
        ------
        InputError
            If the inputs do not fit, or one whose value decides a size is only a descriptor.

        Examples
        --------
        >>> report = tl.jit(lambda x: np.tanh(x + 1)).explain(tl.desc(8, np.float32))
        >>> [task.name for task in report.tasks]
        ['add + tanh']
        """
        from ..reports.explanation import explain

        target, args, kwargs = self._routed(inputs, named)
        target._require_blueprints()
        return explain(self._frontend.name, *target._bound_ahead(args, kwargs))

    def memory(self, /, *inputs: Any, **named: Any) -> Footprint:
        """Returns the bytes that a call needs on each device. Nothing runs.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call, with a `tl.desc` in place of any array.

        Returns
        -------
        Footprint

        Raises
        ------
        InputError
            If the inputs do not fit, or one whose value decides a size is only a descriptor.

        Examples
        --------
        >>> tl.jit(lambda x: x + 1).memory(tl.desc(1000, np.float32)).outputs["cpu"]
        4000
        """
        target, args, kwargs = self._routed(inputs, named)
        return Footprint(*target._bound_ahead(args, kwargs))

    def dot(self, /, *inputs: Any, after: str | None = None, **named: Any) -> str:
        """Returns the graph of a call in Graphviz's DOT language. Nothing runs.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call, with a `tl.desc` in place of any array.
        after : str, optional
            The compiler pass after which to draw, or "import" for the graph before any pass. By
            default it is the last pass.

        Returns
        -------
        str

        Raises
        ------
        InputError
            If no pass is called `after`. The message lists their names.

        Examples
        --------
        >>> tl.jit(lambda x: x + 1).dot(np.zeros(2), after="import").startswith("digraph")
        True
        """
        from ..compiler import draw_passes

        target, args, kwargs = self._routed(inputs, named)
        with loader.COMPILE_LOCK, self._blamed_for_memory():
            self._require_open()
            structure, leaves = target._frontend.arguments(args, kwargs)
            variant = target._frontend.variant(structure, leaves)
            drawings = draw_passes(Residency.of(leaves), variant, self._options)
        if after is not None and after not in drawings:
            raise InputError(f"after=: expected one of {', '.join(drawings)}, got {after!r}")
        return drawings[after or next(reversed(drawings))]

    def profile(
        self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Profile:
        """Makes one call, and times each of its tasks.

        Parameters
        ----------
        *inputs, **named, out, stream
            The arguments of the call.

        Returns
        -------
        Profile
            Print it for a table by op. Its `result` is what the call returned.

        Raises
        ------
        UnsupportedError
            Inside a function that is being traced.

        Examples
        --------
        >>> tl.jit(lambda x: x + 1).profile(np.zeros(2)).result
        array([1., 1.])
        """
        return self._profile(inputs, named, out, stream)

    def _profile(
        self, inputs: Sequence[Any], named: Mapping[str, Any], out: Any, stream: Any
    ) -> Profile:
        from ..reports.event_log import EventLog
        from ..reports.profile import Profile

        self._require_blueprints()
        log, used = EventLog(), []

        def enter(frame: Frame, *arguments: Any) -> Any:
            if frame not in used:
                used.append(frame)
                frame.adopt(self._plans.loaded)
                frame.write_to(log)
            return self._enter(frame, *arguments)

        if is_tracing():
            raise UnsupportedError(
                "profile: a traced call cannot be timed; call profile outside tl.jit"
            )
        frames, frame = self._frames, self._take_frame()
        try:
            result = self._call(frame, enter, inputs, named, out, stream)
            instance = used[-1].instance
            blueprint, variables = instance.loaded.blueprint, instance.variables.copy()
            return Profile(self._frontend.name, result, blueprint, variables, log)
        finally:
            for timed in used:
                timed.write_to(None)
            frame.abandon()
            frames.append(frame)

    def check(self, /, *inputs: Any, **named: Any) -> None:
        """Checks a compiled function against plain Python, by running both on copies.

        Parameters
        ----------
        *inputs, **named
            The arguments of a call. They are not changed.

        Raises
        ------
        MismatchError
            If the two differ.
        UnsupportedError
            For a model. `thunkline bench --compare` checks one against ONNX Runtime.

        Examples
        --------
        >>> tl.jit(lambda x: (x * x).sum()).check(np.arange(3.0))
        """
        raise UnsupportedError(
            f"check: {self._frontend.name} is a model; "
            "`thunkline bench --compare` checks it against ONNX Runtime"
        )

    def synchronize(self) -> None:
        """Waits for the calls that are still running on a GPU.

        Raises
        ------
        ThunklineError
            If one of those calls has failed.
        """
        self._async_calls.synchronize()
        for sibling in list(self._siblings.values()):
            sibling.synchronize()

    def trim(self) -> None:
        """Frees the working memory of earlier calls. The next call allocates what it needs."""
        self._frames = []
        self._async_calls.trim()
        for sibling in list(self._siblings.values()):
            sibling.trim()
        return_free_memory()

    def close(self) -> None:
        """Frees working memory, compiled code and weights.

        Calls in flight finish, and new ones raise `ThunklineError`.
        """
        with loader.COMPILE_LOCK:
            self._closed = True
            self._plans.clear()
            self._frontend.close()
            while self._siblings:
                self._siblings.popitem()[1].close()
        self.trim()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Binds a compiled method to its instance, as Python binds a function."""
        return self if instance is None else _Method(self, instance)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        call = self._public_call()
        return call._replace(kwargs={**call.kwargs, **self._options.given}).reduction()

    def __repr__(self) -> str:
        return f"<thunkline.Executable {self._frontend.name}>"

    def _public_call(self) -> PublicCall:
        """Returns the public call that makes this executable again, less its options."""
        raise NotImplementedError

    def _inline(self, args: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
        """Records a call that is made while another function is being traced."""
        raise NotImplementedError

    def _routed(self, args: Sequence[Any], named: Mapping[str, Any]) -> RoutedCall:
        """Returns the executable that serves these inputs, and them as its front end takes them."""
        return self, args, named

    def _take_frame(self) -> Frame:
        try:
            return self._frames.pop()
        except IndexError:
            return self._new_frame()

    def _new_frame(self) -> Frame:
        self._require_open()
        return Frame(self._threads, self._options.memory_limit)

    def _require_open(self) -> None:
        if self._closed:
            raise ThunklineError(
                f"{self._frontend.name}: the executable is closed; "
                "make another with tl.load or tl.jit"
            )

    @contextlib.contextmanager
    def _blamed_for_memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._frontend.name}: {error}") from error

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> PlanInstance:
        return self._bound_frame(args, named).instance

    def _bound_ahead(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[PlanInstance, list[bool]]:
        """Binds a call without running it. Returns its instance, and which sections are bound."""
        frame = self._bound_frame(args, named)
        return frame.instance, frame.bind_ahead()

    def _bound_frame(self, args: Sequence[Any], named: Mapping[str, Any]) -> Frame:
        frame, (structure, leaves) = self._new_frame(), self._frontend.arguments(args, named)
        signature = self._signatures.intern(structure, Residency.of(leaves))
        arrays = stand_ins(list(map(_placeholder, leaves)))
        self._enter(frame, signature, leaves, arrays, None, _BIND_ONLY)
        plan = frame.instance.plan
        for argument in plan.reads["argument"]:
            if type(leaves[argument]) is Descriptor:
                raise needs_value(plan.inputs[argument].name)
        return frame

    def _call(
        self,
        frame: Frame,
        enter: Enter,
        args: Sequence[Any],
        named: Mapping[str, Any],
        out: Any,
        stream: Any,
    ) -> Any:
        """Makes a call that Python must prepare: with structures, keywords or device arrays."""
        targets: list[Any] = []
        layout = None if out is None else tree.flatten(out, targets)
        structure, leaves = self._frontend.arguments(args, named)
        kinds, mirror = set(map(type, leaves)), None
        if Descriptor in kinds:
            raise InputError(
                f"{self._frontend.name}: expected arrays, got the descriptor of one; "
                "only compile, explain, memory and dot take a tl.desc"
            )
        if out is not None:
            views = list(map(as_target, targets))
            mirror = tree.unflatten(layout, iter(views))
        if stream is not None or DeviceArgument in kinds or any(map(device_argument, targets)):
            result = self._async_calls.run(enter, frame, structure, leaves, mirror, stream)
            return out if result is mirror else result
        signature = self._signatures.intern(structure)
        # Compiled code tells dtypes apart by kind and width, which is too little for these.
        if out is not None and any(
            isinstance(x, np.ndarray) and x.dtype.kind in "mMV" for x in views
        ):
            enter(frame, signature, leaves, leaves, None, _BIND_ONLY)
            validation.flat_out(frame.instance, mirror)
        result = enter(frame, signature, leaves, leaves, mirror, 0)
        if type(result) is list:
            result = finish(frame, leaves, result[0], mirror)
        elif out is not None:
            return out
        return out if result is mirror else result

    def _enter(
        self,
        frame: Frame,
        signature: CallSignature,
        leaves: tuple[Any, ...],
        arrays: tuple[Any, ...],
        out: Any,
        request: int,
    ) -> Any:
        """Enters compiled code, and gives it the plans and memory it asks for, until tasks start.

        `arrays` are the `leaves`, with stand-ins for those that are not in host memory.
        """
        while True:
            frame.request(request)
            result = frame.enter(arrays, out, signature)
            if type(result) is not list or result or (status := frame.status) is Status.DONE:
                return result
            if status is Status.NEED_VARIANT:
                if self._add_plan(frame, signature, leaves, arrays) and is_verified(self._options):
                    self._enter(frame, signature, leaves, arrays, None, _BIND_ONLY)
                    if blueprint := frame.instance.loaded.blueprint:
                        blueprint.check(frame, self._frontend.name)
            elif status is Status.NEED_MEMORY:
                frame.grow()
            elif status in (Status.BAD_OUT, Status.NEED_VALIDATION):
                if out is not None and not request & Request.FLAT_OUT:
                    out, request = (
                        validation.flat_out(frame.instance, out),
                        request | Request.FLAT_OUT,
                    )
                validation.validate_writes(frame.instance.plan, arrays, out or ())
                request |= Request.VALIDATED
            elif status is Status.NULL_ADDRESS:
                label = frame.instance.plan.parameters[frame.detail].label
                raise InputError(f"{label}: expected memory, got a null address")
            else:
                raise frame.check_failure()

    def _prepare(self, frame: Frame, signature: CallSignature, arrays: tuple[Any, ...]) -> None:
        """Compiles, binds and allocates for a call on the host, but runs no task."""
        self._enter(frame, signature, arrays, arrays, None, _BIND_ONLY)
        if is_verified(self._options) and (blueprint := frame.instance.loaded.blueprint):
            blueprint.check(frame, self._frontend.name)

    def _complete(self, frame: Frame, arrays: Sequence[Any], result: Any) -> Any:
        """Finishes a call on the host from what `Frame.enter` returned, and returns its result."""
        if type(result) is not list:
            return result
        with self._blamed_for_memory():
            return finish(frame, arrays, result[0], None)

    def _add_plan(
        self, frame: Frame, signature: CallSignature, leaves: Sequence[Any], arrays: Sequence[Any]
    ) -> bool:
        """Gives the frame the plans that it has not seen, or else a new one.

        Returns whether it had to load or compile a new one.
        """

        def serves(plan: LoadedPlan) -> bool:
            (trial := self._new_frame()).adopt([plan])
            trial.request(_BIND_ONLY)
            trial.enter(arrays, None, signature)
            return trial.status is not Status.NEED_VARIANT

        if frame.adopt(self._plans.loaded):
            return False
        with loader.COMPILE_LOCK, self._blamed_for_memory():
            self._require_open()
            if frame.adopt(self._plans.loaded):
                return False
            self._plans.add(signature, self._frontend.variant(signature.structure, leaves), serves)
            self._plans.tidy()
            return frame.adopt(self._plans.loaded)

    def _require_blueprints(self) -> None:
        with loader.COMPILE_LOCK:
            self._plans.require_blueprints()


class _Method:
    """An executable that is bound to an instance, as a method is."""

    _TAKE_INPUTS = "check", "compile", "dot", "explain", "memory", "profile"

    def __init__(self, executable: Executable, instance: object) -> None:
        self.__func__, self.__self__ = executable, instance

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return self.__func__(self.__self__, *inputs, **named)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__func__, name)
        return functools.partial(found, self.__self__) if name in self._TAKE_INPUTS else found

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


def _placeholder(leaf: Any) -> Any:
    """Returns `leaf`, or for a descriptor an array with just the memory that Bind might read."""
    if not isinstance(leaf, Descriptor):
        return leaf
    if not all(hasattr(size, "__index__") and size >= 0 for size in leaf.shape):
        raise InputError(f"tl.desc: expected sizes of at least 0, got the descriptor {leaf}")
    shape = tuple(map(operator.index, leaf.shape))
    strides = [math.prod(shape[axis + 1 :]) * leaf.dtype.itemsize for axis in range(len(shape))]
    # The array interface cannot name all of ml_dtypes' types.
    memory = np.zeros(MOST_READ_ELEMENTS, (np.void, leaf.dtype.itemsize))
    return as_strided(memory, shape, strides).view(leaf.dtype)
