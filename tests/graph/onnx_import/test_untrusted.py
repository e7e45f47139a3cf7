"""Models that ask for too much, models whose names are code, and inputs as people have them."""

import linecache

import numpy as np
import pytest
from onnx import helper, numpy_helper

import thunkline as tl
from support import assert_same, f32, floats, i64, large
from support.graphs import make_graph, make_model, node
from thunkline.errors import InputError, OutOfMemoryError, UnsupportedError

X = floats(2, 3)


def nested(depth):
    graph = make_graph([node("Neg", "x", "y")], {}, "y")
    for _ in range(depth):
        other = make_graph([node("Abs", "x", "z")], {}, "z")
        choice = node("If", "c", "y", then_branch=graph, else_branch=other)
        graph = make_graph([choice], {}, "y")
    return make_model([choice], {"x": X}, "y", {"c": True})


def calling(depth, calls):
    """Each function calls the one before it `calls` times."""

    def body(level):
        operator = {"op_type": f"F{level - 1}", "domain": "own"} if level else {"op_type": "Neg"}
        return [
            helper.make_node(inputs=[f"v{i}"], outputs=[f"v{i + 1}"], **operator)
            for i in range(calls)
        ]

    model = make_model(body(depth), {"v0": X}, f"v{calls}")
    for level in range(depth):
        ports = ["v0"], [f"v{calls}"]
        model.functions.append(
            helper.make_function("own", f"F{level}", *ports, body(level), model.opset_import)
        )
    return model


def sparse(size):
    model = make_model([node("Add", "x s", "y")], {"x": X}, "y")
    parts = numpy_helper.from_array(f32([1]), "s"), numpy_helper.from_array(i64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return model


def unsqueezed(count):
    return make_model([node("Unsqueeze", "x axes", "y")], {"x": X}, "y", {"axes": np.arange(count)})


@pytest.mark.parametrize(
    ("make", "within", "beyond", "message"),
    [
        (nested, 8, 9, "8 levels of subgraphs"),
        (lambda depth: calling(depth, 1), 32, 500, "32 levels of function calls"),
        (lambda depth: calling(depth, 10), 1, 30, "250,000 nodes"),
        (unsqueezed, 30, 31, "32 axes"),
        (sparse, 3, 2**40, "2,147,483,648 bytes"),
    ],
)
def test_limits(make, within, beyond, message):
    assert tl.load(make(within))(X).size == X.size
    with pytest.raises(UnsupportedError, match=f"expected at most {message}"):
        tl.load(make(beyond))(X)


def test_one_node_cannot_expand_without_end():
    def response(size):
        return tl.load(make_model([node("LRN", "x", "y", size=size)], {"x": image}, "y"))(image)

    image = floats(1, 3, 2, 2)
    assert response(11).shape == image.shape
    with pytest.raises(UnsupportedError, match=r"LRN.*too many operations"):
        response(2**40)
    einsum = node("Einsum", "x " * 1000, "y", equation=",".join(["ab"] * 1000))
    with pytest.raises(InputError, match="expected at most 64 operands"):
        tl.load(make_model([einsum], {"x": X}, "y"))(X)


def test_filters_that_a_step_spreads_widely_count_as_working_memory():
    def load(step):
        spread = node("ConvTranspose", "x w", "y", strides=[step])
        model = make_model([spread], {"x": x}, "y", {"w": f32([[[3]]])})
        return tl.load(model, memory_limit=1 << 20)

    x = f32([[[1, 2]]])
    assert_same(load(100)(x), f32([[[3, *[0] * 99, 6]]]))
    with pytest.raises(OutOfMemoryError, match="memory_limit"):
        load(2**36)(x)


def test_constants_that_double_are_folded_only_so_far():
    nodes = [node("Concat", f"c{i} c{i}", f"c{i + 1}", axis=0) for i in range(40)]
    model = tl.load(
        make_model(nodes, {}, "c40", {"c0": np.ones(200, np.uint8)}), memory_limit=1 << 20
    )
    assert model.memory().weights["cpu"] < 1 << 27
    with pytest.raises(OutOfMemoryError):
        model()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", large.KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.slow
def test_a_deep_chain_meets_no_recursion_limit(kind, device, monkeypatch):
    monkeypatch.delenv("THUNKLINE_VERIFY")  # The plan checker is quadratic.
    report = tl.load(kind(1200), device=device).explain(large.X)
    assert list(report.outputs.values()) == [f"float32[{4796 if kind is large.wide else 4},4]"]


def test_no_name_or_string_becomes_code():
    text = '"""\'); import sys; sys.exit(1) # {0} {args} \\\n\x00'

    @tl.kernel(outputs=lambda x, mode: tl.like(x))
    def measure(x, mode, out):
        out[:] = len(mode)

    custom = helper.make_node("Measure", [text], [text * 2], text, domain="own", mode=text)
    model = make_model(
        [custom, helper.make_node("Gather", [text * 2, "i"], ["y"], text)],
        {text: X, "i": i64(0)},
        "y",
    )
    executable = tl.load(model, ops={"own::Measure": measure})
    assert_same(executable.run({text: X, "i": 1})["y"], f32([len(text)] * 3))
    with pytest.raises(InputError, match="index 7 is out of range"):
        executable.run({text: X, "i": 7})
    sources = (
        "".join(entry[2]) for name, entry in linecache.cache.items() if name.startswith("<kernel")
    )
    assert not any("sys.exit" in source.replace(repr(text), "") for source in sources)


def test_inputs_as_people_have_them(tmp_path):
    folder = tmp_path / "mes modèles 模型"
    folder.mkdir()
    inputs = {"x": X, "k": (np.int32, [])}
    nodes = [node("Cast", "k", "f", to=1), node("Mul", "x f", "y")]
    (folder / "m é.onnx").write_bytes(make_model(nodes, inputs, "y").SerializeToString())
    np.save(folder / "x.npy", X)
    model = tl.load(folder / "m é.onnx")
    forms = (
        X.tolist(),
        np.asfortranarray(X),
        X.astype(">f4"),
        np.load(folder / "x.npy", mmap_mode="r"),
    )
    for x in (*forms, list(X)):
        assert_same(model(x, 2), X * 2)
    with pytest.raises(InputError, match=r"expected float32\[n,n\], got float64\[2,3\]"):
        model(X.astype(float), 2)
    with pytest.raises(InputError, match=r"expected int32\[\], got 2.5"):
        model(X, 2.5)


def test_a_mean_of_integers_that_no_converter_widens_is_refused():
    x = np.ones((1, 1, 2), np.int64)
    with pytest.raises(InputError, match="reduce_mean has no kernel for int64"):
        tl.load(make_model([node("GlobalAveragePool", "x", "y")], {"x": x}, "y"))(x)
