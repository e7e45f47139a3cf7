import pickle
import pickletools
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, floats, models, pickled, run_python
from support.graphs import make_model, node
from thunkline import pickles
from thunkline.errors import InputError, ModelError, UnsupportedError

X = floats(3, 400)
STORED = Path(__file__).parents[2] / "pickles"
OBJECTS = pickled.objects()

SENDER = """
    import pickle
    import numba, numpy as np, thunkline as tl

    @numba.njit
    def helper(value):
        return value * 3

    @tl.kernel(outputs=lambda x: tl.like(x))
    def triple(x, out):
        for i in range(x.size):
            out[i] = helper(x[i])

    offset = np.arange(2.0)

    @tl.jit(static="sign")
    def function(x, sign):
        return triple(x) * sign + offset

    function(np.ones(2), -1)
    pickle.dump((function, triple), open("sent", "wb"))
"""
RECEIVER = """
    import pickle
    import numpy as np, thunkline as tl

    function, triple = pickle.load(open("sent", "rb"))
    tl.engine.native.loader._compile = None
    print(function(np.ones(2), -1), triple(np.ones(1)))
"""


def test_a_function_with_its_kernels_compiles_from_the_cache_on_arrival(tmp_path):
    run_python(SENDER, cwd=tmp_path)
    assert run_python(RECEIVER, cwd=tmp_path) == "[-3. -2.] [3.]"


def test_a_model_travels_without_its_file(tmp_path):
    @tl.kernel(outputs=lambda x, gain: tl.like(x))
    def scale(x, gain, out):
        out[:] = x * gain

    nodes = [
        node("MatMul", "x w", "p"),
        node("Celu", "p", "c"),
        node("Scale", "c", "y", domain="own", gain=2.0),
    ]
    path = tmp_path / "m.onnx"
    path.write_bytes(make_model(nodes, {"x": X}, "y", {"w": floats(400, 300)}).SerializeToString())
    model = tl.load(path, ops={"own::Scale": scale}, threads=1, memory_limit=10**6)
    expected, sent = model(X), pickle.dumps(model)
    path.unlink()
    arrived = pickle.loads(sent)
    assert_same(arrived(X), expected)
    assert (arrived.inputs, arrived._options) == (model.inputs, model._options)


def test_cuda_kernels_and_host_tasks_travel():
    @tl.kernel(outputs=tl.like, launch=lambda x: (1, x.size))
    @cuda.jit
    def negate(x, out):
        out[cuda.grid(1)] = -x[cuda.grid(1)]

    flip = tl.host_task(lambda x: x[::-1], outputs=tl.like)
    both = pickle.loads(pickle.dumps(tl.jit(lambda x: flip(negate(x)))))
    assert_same(both(X[0, :3]), -X[0, 2::-1])
    foreign = tl.host_task(*pickled.C_FUNCTION)
    assert pickle.loads(pickle.dumps(foreign))(np.ones(1)) is None


def stored(format_, name):
    return pickle.loads((STORED / f"format{format_}.pickle").read_bytes())[name]


def outcome(item, arguments):
    arguments = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    return item(*arguments), arguments


@pytest.mark.skipif(pickles.PYTHON != "3.11", reason="they were written by Python 3.11")
@pytest.mark.parametrize("name", OBJECTS)
@pytest.mark.parametrize("format_", range(1, pickles.FORMAT + 1))
def test_a_stored_pickle_opens_whole_and_can_be_sent_on(format_, name):
    if name == "C function" and sys.platform != "linux":
        pytest.skip("it names Linux's C library")
    original, *arguments = OBJECTS[name]
    opened = pickle.loads(stored(format_, name))
    for item in opened, pickle.loads(pickle.dumps(opened)):
        assert_same(outcome(item, arguments), outcome(original, arguments))
        assert repr(item) == repr(original)
        assert getattr(item, "_options", None) == getattr(original, "_options", None)


def strings_in(data):
    """Those of a pickle, and of the pickles inside it."""
    for _, argument, _ in pickletools.genops(data):
        if isinstance(argument, bytes) and argument.startswith(b"\x80\x05"):
            yield from strings_in(argument)
        elif isinstance(argument, str):
            yield argument


@pytest.mark.parametrize("name", OBJECTS)
def test_a_pickle_names_only_what_is_public(name):
    def modules(data):
        return {text for text in strings_in(data) if text.startswith("thunkline.")}

    assert modules(pickle.dumps(OBJECTS[name][0])) <= {"thunkline.pickles", "thunkline.ops"}
    assert any(text.startswith("thunkline.engine") for text in modules(stored(1, name)))


def test_a_public_function_is_pickled_by_its_public_name():
    for item in tl.jit, tl.repeat, tl.Tiling, tl.copy_ranges, tl.copy, tl.ops.abs, tl.ops.softmax:
        assert pickle.loads(data := pickle.dumps(item)) is item
        assert next(strings_in(data)) in ("thunkline", "thunkline.ops")


@pytest.mark.parametrize("format_", range(1, pickles.FORMAT + 1))
def test_a_pickle_of_another_python_is_refused(format_, monkeypatch):
    monkeypatch.setattr(pickles, "PYTHON", "3.99")
    with pytest.raises(UnsupportedError, match=r"of Python 3\.99, got one of Python 3\.11"):
        pickle.loads(stored(format_, "function"))


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    monkeypatch.setattr(pickles, "FORMAT", 3)
    sent = pickle.dumps(tl.jit(np.negative))
    monkeypatch.undo()
    with pytest.raises(UnsupportedError, match="format 2 or earlier, got format 3"):
        pickle.loads(sent)


@pytest.mark.parametrize("name", ["silero", "own"])
def test_a_model_arrives_with_its_names_ports_and_plan(name):
    model = tl.load(models.silero()) if name == "silero" else OBJECTS["model"][0]
    feeds = models.silero_feeds() if name == "silero" else {"x": pickled.X, "flag": False}
    arrived = pickle.loads(pickle.dumps(model))
    assert (arrived.inputs, arrived.outputs) == (model.inputs, model.outputs)
    assert str(arrived.explain(**feeds)) == str(model.explain(**feeds))
    assert_same(arrived.run(feeds), model.run(feeds))


def test_external_data_can_be_given_as_bytes(tmp_path):
    weights = floats(400, 3)
    proto = make_model([node("MatMul", "x w", "y")], {"x": X}, "y", {"w": weights})
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    encoded, data = (tmp_path / "m.onnx").read_bytes(), bytearray((tmp_path / "w.bin").read_bytes())
    model = tl.load(encoded, external_data={"w.bin": data}, name="mine")
    data[:] = bytes(len(data))
    assert_same(model(X), X @ weights, 1e-4)
    assert repr(model) == "<thunkline.Executable mine>"
    with pytest.raises(ModelError, match=r"expected data for float32\[400,3\]"):
        tl.load(encoded, external_data={"w.bin": data[:-1]})
    with pytest.raises(ModelError, match=r"give 'w\.bin' in external_data="):
        tl.load(encoded, external_data={"other.bin": data})
    with pytest.raises(InputError, match="external_data=: expected a dict"):
        tl.load(encoded, external_data={"w.bin": "text"})
