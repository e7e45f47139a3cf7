"""The object that users call."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...abi import Request, Status
from ...errors import InputError, InternalError, OutOfMemoryError, ThunklineError, UnsupportedError
from ...graph.contents import MOST_ELEMENTS, needs_value
from ...graph.layout import Layout
from ...graph.onnx_import.format.reader import Port
from ...graph.tracing import tree
from ...graph.tracing.descriptors import Descriptor
from ...graph.tracing.recorder import is_tracing
from ...graph.tracing.tensor import Tensor
from ..compiler import Options, compile_variant, draw_passes, is_verified
from ..devices.interface import DeviceArgument
from ..devices.registry import device_argument
from ..lowering.constants import Constants
from ..lowering.probes import probes_of
from ..native import loader
from ..native.allocation import return_free_memory
from ..native.cores import available_cores
from ..plan.plan import Plan
from ..plan.signature import FLAT, CallSignature, Residency, Signatures
from ..reports import explanation
from ..reports.profile import Profile
from ..runtime import validation
from ..runtime.async_calls import AsyncCalls, Enter, new_outputs, stand_ins
from ..runtime.event_log import Log
from ..runtime.footprint import Footprint
from ..runtime.frames import Frame
from ..runtime.instances import Instance
from ..schedule.checker import find_fault
from .frontends import Frontend

# Beyond this many variants, the oldest goes.
MOST_VARIANTS = 64


class Executable:
    """A graph that runs as one native call. `tl.jit` and `tl.load` make one.

    It compiles a variant for each combination of dtypes and ranks. A new size compiles nothing,
    unless it decides a rank or a branch. Any number of threads may call it at once.
    """

    def __init__(self, frontend: Frontend, options: Options) -> None:
        self._frontend, self._options = frontend, options
        self._threads = options.threads or available_cores()
        self._constants = Constants()
        self._plans: list[Plan] = []
        # Idle frames. Popping and appending are atomic, so taking one needs no lock.
        self._frames: list[Frame] = []
        self._compiled, self._closed = itertools.count(1), False
        self._signatures = Signatures()
        new_frame = functools.partial(Frame, self._threads, options.memory_limit)
        self._async_calls = AsyncCalls(new_frame, self._signatures)
        self._probes = probes_of(options.dump, options.dump_only, options.check_finite)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Names, dtypes and shapes. For a function, those of the variant traced last."""
        return self._frontend.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """Like `inputs`."""
        return self._frontend.outputs

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Runs the graph. `out` mirrors the result, receives it and is returned.

        A call with results on a GPU returns without waiting for them. It runs on `stream`, or else
        on that of its first device array.
        """
        frames = self._frames
        try:
            frame = frames.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            if named or stream is not None:
                return self._call(frame, self._enter, inputs, named, out, stream)
            result = frame.enter(inputs, out, FLAT)
            if type(result) is not list:
                return result
            if result:
                return _finish(frame, inputs, result[0], out)
            return self._call(frame, self._enter, inputs, named, out, stream)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._frontend.name}: {error}") from error
        finally:
            frames.append(frame)

    def run(
        self, feeds: Mapping[str, Any], *, out: Any = None, stream: Any = None
    ) -> dict[str, np.ndarray]:
        """Runs the graph on inputs by name, and gives the outputs by name. So is `out` keyed."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InputError(f"run: expected a dict of inputs by name, got {type(feeds).__name__}")
        return self._frontend.run(self, feeds, out, stream)

    def explain(self, /, *inputs: Any, **named: Any) -> explanation.Explanation:
        """The tasks, fusions and arena size for these inputs or descriptors. Nothing runs."""
        return explanation.explain(self._frontend.name, *self._bound_ahead(inputs, named))

    def memory(self, /, *inputs: Any, **named: Any) -> Footprint:
        """The bytes that these inputs or descriptors need on each device. Nothing runs."""
        return Footprint(*self._bound_ahead(inputs, named))

    def dot(self, /, *inputs: Any, after: str | None = None, **named: Any) -> str:
        """The graph for these inputs in Graphviz's DOT language, after a pass or after them all."""
        structure, leaves = self._frontend.arguments(inputs, named)
        with loader.COMPILE_LOCK, self._blamed_for_memory():
            self._require_open()
            variant = self._frontend.variant(structure, leaves)
            drawings = draw_passes(Residency.of(leaves), variant, self._options)
        if after is not None and after not in drawings:
            raise InputError(f"after=: expected one of {', '.join(drawings)}, got {after!r}")
        return drawings[after or next(reversed(drawings))]

    def profile(
        self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Profile:
        """Makes one call, and times each of its tasks."""
        log, used = Log(), []

        def enter(frame: Frame, *arguments: Any) -> Any:
            if frame not in used:
                used.append(frame)
                frame.write_to(log)
            return self._enter(frame, *arguments)

        if is_tracing():
            raise UnsupportedError("profile: a traced call cannot be timed")
        frames = self._frames
        try:
            frame = frames.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            result = self._call(frame, enter, inputs, named, out, stream)
            instance = used[0].instance
            return Profile(
                self._frontend.name, result, instance.plan, instance.variables.copy(), log
            )
        finally:
            for timed in used:
                timed.write_to(None)
            frames.append(frame)

    def synchronize(self) -> None:
        """Waits for the calls that are still running on a GPU, and raises what they report."""
        self._async_calls.synchronize()

    def trim(self) -> None:
        """Gives the arenas back. The next call allocates what it needs."""
        self._frames = []
        self._async_calls.trim()
        return_free_memory()

    def close(self) -> None:
        """Gives back arenas, plans and weights. Calls in flight finish; new ones fail."""
        with loader.COMPILE_LOCK:
            self._closed = True
            self._plans, self._constants = [], Constants()
            self._frontend.close()
        self.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        self._require_open()
        call = self._frontend.public_call()
        return call._replace(kwargs={**call.kwargs, **self._options.given}).reduction()

    def __repr__(self) -> str:
        return f"<thunkline.Executable {self._frontend.name}>"

    def _new_frame(self) -> Frame:
        self._require_open()
        return Frame(self._threads, self._options.memory_limit)

    def _require_open(self) -> None:
        if self._closed:
            raise ThunklineError(f"{self._frontend.name}: the executable is closed")

    @contextlib.contextmanager
    def _blamed_for_memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._frontend.name}: {error}") from error

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> Instance:
        return self._bound_frame(args, named).instance

    def _bound_ahead(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Instance, list[bool]]:
        """An instance, and which of its sections could be bound without a run."""
        frame = self._bound_frame(args, named)
        return frame.instance, frame.bind_ahead()

    def _bound_frame(self, args: Sequence[Any], named: Mapping[str, Any]) -> Frame:
        frame = self._new_frame()
        structure, leaves = self._frontend.arguments(args, named)
        signature = self._signatures.intern(structure, Residency.of(leaves))
        arrays = stand_ins(list(map(_placeholder, leaves)))
        self._enter(frame, signature, leaves, arrays, None, Request.BIND_ONLY | Request.VALIDATED)
        plan = frame.instance.plan
        for read in plan.reads:
            if isinstance(leaves[read.argument], Descriptor):
                raise needs_value(plan.parameters[read.argument].name)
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
        """A call that Python must prepare: one with structures, keywords or device arrays."""
        structure, leaves = self._frontend.arguments(args, named)
        kinds = set(map(type, leaves))
        if any(issubclass(kind, Tensor) for kind in kinds):
            if out is not None:
                raise UnsupportedError("out=: a traced call cannot take it; assign the result")
            self._require_open()
            return self._frontend.inline(args, named)
        if Descriptor in kinds:
            raise InputError(f"{self._frontend.name}: expected arrays, got the descriptor of one")
        targets: list[Any] = []
        tree.flatten(out, targets)
        if stream is not None or DeviceArgument in kinds or any(map(device_argument, targets)):
            return self._async_calls.run(enter, structure, leaves, out, stream)
        result = enter(frame, self._signatures.intern(structure), leaves, leaves, out, 0)
        if type(result) is list:
            return _finish(frame, leaves, result[0], out)
        return result if out is None else out

    def _enter(
        self,
        frame: Frame,
        signature: CallSignature,
        leaves: tuple[Any, ...],
        arrays: tuple[Any, ...],
        out: Any,
        request: int,
    ) -> Any:
        """Enters compiled code, giving it what it asks for, until tasks have started.

        `arrays` are the leaves, with stand-ins for those that are not in host memory.
        """
        while True:
            frame.request(request)
            result = frame.enter(arrays, out, signature)
            if type(result) is not list or result or (status := frame.status) is Status.DONE:
                return result
            if status is Status.NEED_VARIANT:
                if self._add_plan(frame, signature, leaves) and is_verified(self._options):
                    self._enter(
                        frame,
                        signature,
                        leaves,
                        arrays,
                        None,
                        Request.BIND_ONLY | Request.VALIDATED,
                    )
                    self._check_plan(frame)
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

    def _add_plan(self, frame: Frame, signature: CallSignature, leaves: Sequence[Any]) -> bool:
        """Gives the frame the plans that it has not seen, or else compiles one and says so."""
        if frame.adopt(self._plans):
            return False
        with loader.COMPILE_LOCK, self._blamed_for_memory():
            self._require_open()
            if frame.adopt(self._plans):
                return False
            variant = self._frontend.variant(signature.structure, leaves)
            plan = compile_variant(signature, variant, self._options, self._constants, self._probes)
            self._plans = [*self._plans[1 - MOST_VARIANTS :], plan]
            # Plans share packed weights. A fresh store lets those of dropped plans go in time.
            if not next(self._compiled) % MOST_VARIANTS:
                self._constants = Constants()
            del variant
            return_free_memory()
            return frame.adopt(self._plans)

    def _check_plan(self, frame: Frame) -> None:
        """Data-dependent sizes are taken to be small. A section that refuses that is skipped."""
        instance = frame.instance
        instance.assume_small_sizes()
        for number, state in enumerate(instance.sections):
            if frame.bind_section(number):
                evaluate = instance.evaluator(state)
                steps = state.section.order.steps
                if fault := find_fault(steps, evaluate, state.locator(evaluate)):
                    raise InternalError(f"the plan of {self._frontend.name} is unsafe: {fault}")


def _finish(frame: Frame, inputs: Sequence[Any], result: Any, out: Any) -> Any:
    made: list[Any] = []

    def allocate() -> list[int]:
        made.extend(new_outputs(frame.instance, inputs, 0))
        return [array.ctypes.data for array in made]

    frame.finish(allocate)
    plan = frame.instance.plan
    if out is not None:
        return validation.filled_parts(frame.instance, out) if plan.is_data_dependent else out
    if made or isinstance(result, tuple):
        return tree.unflatten(plan.result, iter(made or result))
    return result


def _placeholder(leaf: Any) -> Any:
    """For a descriptor, an array with just the memory that binding might read."""
    if not isinstance(leaf, Descriptor):
        return leaf
    if not all(hasattr(size, "__index__") and size >= 0 for size in leaf.shape):
        raise InputError(f"explain: expected sizes of at least 0, got the descriptor {leaf}")
    strides: Any = Layout.dense(leaf.shape).strides
    memory = np.zeros(MOST_ELEMENTS, leaf.dtype)
    return as_strided(memory, leaf.shape, [stride * memory.itemsize for stride in strides])
