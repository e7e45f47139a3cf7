"""The compile phase: from a variant's graph to its plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..base.abi import MOST_THREADS
from ..base.device_names import CPU
from ..graph import ops
from ..graph.ir import Graph
from ..graph.ops.control import Control, Loop
from ..graph.passes import rewrite_graph
from ..graph.passes.dot import as_dot
from ..graph.passes.placement import Machine
from .assembly.assemble import assemble
from .assembly.blueprint import Blueprint
from .devices import registry
from .lowering.context import Constants, LoweringContext
from .lowering.immediate import evaluate_constant
from .lowering.inlining import whole_loop
from .lowering.lowering import has_kernel
from .lowering.probes import Probe, probes_of
from .native.cores import available_cores
from .plan.plan import Plan
from .plan.signature import Residency
from .schedule.ordering import order_for_memory
from .schedule.scheduler import schedule
from .variants import Options, Variant, is_verified


class Compiler:
    """The compiler of one executable, whose variants share their packed weights."""

    def __init__(self, options: Options) -> None:
        self._options, self.constants = options, Constants()
        self._probes = probes_of(options.dump, options.dump_only, options.check_finite)

    def compile(self, residency: Residency | None, variant: Variant) -> tuple[Plan, Blueprint]:
        return compile_variant(residency, variant, self._options, self.constants, self._probes)

    def forget_weights(self) -> None:
        self.constants = Constants()


def compile_variant(
    residency: Residency | None,
    variant: Variant,
    options: Options,
    constants: Constants,
    probes: Sequence[Probe],
) -> tuple[Plan, Blueprint]:
    graph = variant.make_graph()
    machine, gpu = _machine(residency, graph, variant, options)
    context = LoweringContext(
        options.debug,
        constants,
        gpu,
        probes,
        options.check_finite,
        embeds=options.optimize,
        threads=graph.shapes.new_variable(options.threads or available_cores(), 1, MOST_THREADS),
        allows_tf32=options.precision == "tf32",
        whole_loop=whole_loop if options.optimize and not probes else None,
    )
    # A model's results are in C order, as other runtimes give them.
    is_numpys = variant.watches is not None and not residency and machine.default == CPU
    _rewrite(graph, machine, context, options, follows_fortran=is_numpys)
    outputs = list(zip(variant.output_names, machine.outputs, strict=True))
    return assemble(graph.shapes, schedule(graph, outputs, context), context)


def draw_passes(residency: Residency | None, variant: Variant, options: Options) -> dict[str, str]:
    """Returns the graph in DOT as it was imported and after each pass's last run, by pass name."""
    graph = variant.make_graph()
    drawings = {"import": as_dot(graph)}

    def draw(name: str) -> None:
        drawings.pop(name, None)
        drawings[name] = as_dot(graph)

    machine, gpu = _machine(residency, graph, variant, options)
    _rewrite(graph, machine, LoweringContext(options.debug, Constants(), gpu), options, draw)
    return drawings


def _machine(
    residency: Residency | None, graph: Graph, variant: Variant, options: Options
) -> tuple[Machine, str | None]:
    """Returns the devices to place a graph on, and the GPU of the caller's stream, if any."""
    gpu, outputs = None, [CPU] * len(variant.output_names)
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
    is_body: bool = False,
) -> None:
    """Rewrites `graph`, and then each of its bodies for the devices that their operands are on."""
    for node in graph.nodes:
        if isinstance(node.op, ops.OnDevice | ops.DeviceCopy):
            registry.device(node.op.device)
            registry.device(getattr(node.op, "source", None) or CPU)
    evaluate = functools.partial(evaluate_constant, context=context)
    verified = is_verified(options)
    rewrite_graph(
        graph,
        machine,
        evaluate,
        optimize=options.optimize,
        verified=verified,
        log=context.passes,
        follows_fortran=follows_fortran,
        tiling_threads=None if is_body or context.probes else context.threads,
        after=after,
    )
    if options.optimize:
        context.passes.run("order_for_memory", functools.partial(order_for_memory, graph))
    for node in graph.nodes:
        if isinstance(op := node.op, Control):
            device = node.device or CPU
            outputs = [device] * len(op.types)
            if isinstance(op, Loop):
                outputs.insert(0, CPU)  # Whether to go on
            for body in op.bodies:
                for position, source in enumerate(body.inputs, len(node.inputs) - len(body.inputs)):
                    source.device = CPU if position in op.hosted else device
                _rewrite(
                    body,
                    replace(machine, default=device, outputs=outputs),
                    context,
                    options,
                    is_body=True,
                )
    after("order_for_memory" if options.optimize else "place")
