"""The compile phase: from a variant's graph to its plan."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..abi import MOST_THREADS
from ..errors import InputError
from ..graph import ops, weights
from ..graph.conversion.watches import Watches
from ..graph.ir import CPU, Graph
from ..graph.ops.control import Control, Loop
from ..graph.ops.devices import device_name
from ..graph.passes import rewrite_graph
from ..graph.passes.dot import as_dot
from ..graph.passes.placement import Machine
from ..graph.tracing.tree import Tree
from ..jit_kernels.layouts.host import host
from .devices import registry
from .lowering.constants import Constants
from .lowering.context import LoweringContext
from .lowering.immediate import evaluate_constant
from .lowering.inlining import whole_loop
from .lowering.lowering import has_kernel
from .lowering.probes import Probe
from .native.cores import available_cores
from .plan.plan import Plan
from .plan.signature import CallSignature, Residency
from .schedule.ordering import order_for_memory
from .schedule.scheduler import schedule


@dataclass(frozen=True)
class Variant:
    """What a front end makes of a call. `result` is the structure of the outputs."""

    graph: Graph
    result: Tree
    output_names: Sequence[str]
    #: The Python values that a trace has read.
    watches: Watches | None = None


@dataclass(frozen=True)
class Options:
    device: str | None = None
    threads: int | None = None
    optimize: bool = True
    memory_limit: int | None = None
    debug: bool = False
    strict: bool = False
    check_finite: bool = False
    dump: str | os.PathLike[str] | None = None
    dump_only: str | Sequence[str] = ()
    precision: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults, as keywords."""
        defaults = vars(Options())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    @staticmethod
    def parse(given: dict[str, Any]) -> Options:
        if unknown := given.keys() - Options.__annotations__.keys():
            raise InputError(
                f"options: expected some of {list(Options.__annotations__)}, got {sorted(unknown)}"
            )
        options = Options(**given)
        if options.device is not None:
            options = replace(options, device=device_name(options.device, "device="))
            _require_device(options.device)
        if options.precision not in (None, "tf32"):
            raise InputError(f'precision=: expected None or "tf32", got {options.precision!r}')
        for name, low, high in ("threads", 1, MOST_THREADS), ("memory_limit", 0, 2**63 - 1):
            value = getattr(options, name)
            if value is not None and not (hasattr(value, "__index__") and low <= value <= high):
                raise InputError(
                    f"{name}=: expected an integer from {low} to {high}, got {value!r}"
                )
        return options


def _require_device(device: str | None) -> None:
    if device:
        registry.device(device)


def is_verified(options: Options) -> bool:
    return options.debug or bool(os.environ.get("THUNKLINE_VERIFY"))


def compile_variant(
    signature: CallSignature,
    variant: Variant,
    options: Options,
    constants: Constants,
    probes: Sequence[Probe],
) -> Plan:
    graph = variant.graph
    machine, gpu = _machine(signature.residency, variant, options)
    context = LoweringContext(
        options.debug,
        constants,
        gpu,
        probes,
        options.check_finite,
        embeds=options.optimize,
        threads=options.threads or available_cores(),
        allows_tf32=options.precision == "tf32",
        whole_loop=whole_loop if options.optimize and not probes else None,
    )
    # A model's results are in C order, as other runtimes give them.
    is_numpys = variant.watches is not None and not signature.residency and machine.default == CPU
    _rewrite(graph, machine, context, options, follows_fortran=is_numpys)
    outputs = list(zip(variant.output_names, machine.outputs, strict=True))
    ordered = schedule(graph, outputs, context)
    plan = Plan(signature, graph.shapes, ordered, variant.result, context, variant.watches)
    weights.drop_idle_pages()
    return plan


def draw_passes(residency: Residency | None, variant: Variant, options: Options) -> dict[str, str]:
    """The graph as DOT: as it was made, and after the last time that each pass ran."""
    drawings = {"import": as_dot(variant.graph)}

    def draw(name: str) -> None:
        drawings.pop(name, None)
        drawings[name] = as_dot(variant.graph)

    machine, gpu = _machine(residency, variant, options)
    _rewrite(
        variant.graph, machine, LoweringContext(options.debug, Constants(), gpu), options, draw
    )
    return drawings


def _machine(
    residency: Residency | None, variant: Variant, options: Options
) -> tuple[Machine, str | None]:
    """Also gives the GPU that the caller's stream belongs to."""
    graph, gpu, outputs = variant.graph, None, [CPU] * len(variant.output_names)
    if residency:
        gpu = residency.first_accelerator
        outputs = residency.output_devices(variant.result, graph.aliases, len(outputs))
        for source, device in zip(graph.inputs, residency.inputs, strict=True):
            source.device = device
    default = options.device or next((s.device for s in graph.inputs if s.device != CPU), CPU)
    machine = Machine(
        default,
        gpu or "cuda:0",
        outputs,
        has_kernel=has_kernel,
        multiplies_pairs=host().multiplies_pairs,
        strict=options.strict,
    )
    return machine, gpu


def _rewrite(
    graph: Graph,
    machine: Machine,
    context: LoweringContext,
    options: Options,
    after: Callable[[str], None] = lambda name: None,
    follows_fortran: bool = False,
) -> None:
    """Rewrites `graph`, and then each of its bodies for the devices that their operands are on."""
    for node in graph.nodes:
        if isinstance(node.op, ops.OnDevice | ops.DeviceCopy):
            _require_device(node.op.device)
            _require_device(getattr(node.op, "source", None))
    evaluate = functools.partial(evaluate_constant, context=context)
    verified = is_verified(options)
    rewrite_graph(
        graph,
        machine,
        evaluate,
        optimize=options.optimize,
        verified=verified,
        follows_fortran=follows_fortran,
        after=after,
    )
    if options.optimize:
        order_for_memory(graph)
    for node in graph.nodes:
        if isinstance(op := node.op, Control):
            device = node.device or CPU
            outputs = [device] * len(op.types)
            if isinstance(op, Loop):
                outputs.insert(0, CPU)  # Whether to go on
            for body in op.bodies:
                for position, source in enumerate(body.inputs, len(node.inputs) - len(body.inputs)):
                    source.device = CPU if position in op.hosted else device
                _rewrite(body, replace(machine, default=device, outputs=outputs), context, options)
    after("order_for_memory" if options.optimize else "place")
