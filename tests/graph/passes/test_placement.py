import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats
from support.random_graphs import check_random_graph
from thunkline.engine import compiler
from thunkline.graph import ops
from thunkline.graph.passes.placement import place

X = floats(3, 4)
on, copy = tl.on_device, tl.device_copy

#: The function, the default device, and each node's op and device. A copy shows as ">device".
PLACEMENTS = {
    "the default": (lambda x: -x, "cuda", ">cuda:0 negative@cuda:0 >cpu"),
    "on_device takes what only it reads": (
        lambda x: abs(on(-np.exp(x), "cuda")),
        None,
        ">cuda:0 exp@cuda:0 negative@cuda:0 >cpu absolute@cpu",
    ),
    "one copy for all readers": (
        lambda x: on(-x + np.exp(x.T).T, "cuda"),
        None,
        ">cuda:0 negative@cuda:0 exp@cuda:0 add@cuda:0 >cpu",
    ),
    "readers follow a copy": (
        lambda x: np.exp(-copy(x, "cuda:1")),
        None,
        ">cuda:1 negative@cuda:1 exp@cuda:1 >cpu",
    ),
    "a copy fixes its source": (
        lambda x: copy(-x, "cpu", source="cuda:1"),
        None,
        ">cuda:1 negative@cuda:1 >cpu",
    ),
    "a copy within a device": (lambda x: -copy(x, "cpu"), "cuda", "negative@cpu"),
    "a chain": (lambda x: -copy(copy(x, "cuda:0"), "cuda:1"), None, ">cuda:1 negative@cuda:1 >cpu"),
    "a round trip": (lambda x: -copy(copy(x, "cuda"), "cpu"), None, "negative@cpu"),
    "between two GPUs": (
        lambda x: abs(copy(-x, "cuda:1")),
        "cuda",
        ">cuda:0 negative@cuda:0 >cuda:1 absolute@cuda:1 >cpu",
    ),
    "sizes live on the host": (
        lambda x: -x.reshape(on(x.shape[0] * 2, "cuda"), -1),
        "cuda",
        ">cuda:0 negative@cuda:0 >cpu",
    ),
}


@pytest.fixture
def placements(monkeypatch):
    """The outline of each graph after placement, and whether placing it again changed it."""
    seen = []

    def rewrite(graph, machine, evaluate, **options):
        original(graph, machine, evaluate, optimize=False, verified=True, log=options["log"])
        steps = (
            f">{node.device}"
            if isinstance(node.op, ops.DeviceCopy)
            else f"{node.op.name}@{node.device}"
            for node in graph.nodes
            if not isinstance(node.op, ops.View)
        )
        seen.append((" ".join(steps), place(graph, machine)))

    original = compiler.rewrite_graph
    monkeypatch.setattr(compiler, "rewrite_graph", rewrite)
    return seen


@pytest.mark.parametrize("name", PLACEMENTS)
def test_nodes_and_copies_are_placed_so_and_stay_so(name, placements):
    function, device, expected = PLACEMENTS[name]
    tl.jit(function, device=device)(X)
    assert placements == [(expected, False)]


def test_placing_any_graph_twice_changes_nothing(placements):
    for seed in range(100, 115):
        check_random_graph(seed)
    assert not any(changed for _, changed in placements)


def test_nothing_fuses_through_a_copy():
    executable = tl.jit(lambda x: abs(on(-x, "cuda")))
    assert_same(executable(X), abs(X))
    assert {"negative", "absolute"} <= {task.name for task in executable.explain(X).tasks}


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu", "got 'gpu'"), ("cuda:-1", "got"), (0, "got"), ("cuda:2", "below 2")],
)
def test_an_invalid_device_is_an_error(device, message):
    for function in (
        lambda x: on(x, device),
        lambda x: copy(x, device),
        lambda x: copy(x, "cpu", source=device),
    ):
        with pytest.raises(tl.ThunklineError, match=message):
            tl.jit(function)(X)
