import ctypes.util
import pickle

import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, floats, run_python
from support.graphs import make_model, node
from thunkline.errors import UnsupportedError

X = floats(3, 400)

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
    foreign = tl.host_task(ctypes.util.find_library("c"), "sched_yield")
    assert pickle.loads(pickle.dumps(foreign))(np.ones(1)) is None


def test_a_pickle_of_another_version_is_refused(monkeypatch):
    sent = pickle.dumps(tl.jit(np.negative))
    monkeypatch.setattr(tl, "__version__", "9.9")
    with pytest.raises(UnsupportedError, match=r"expected a pickle of thunkline 9\.9"):
        pickle.loads(sent)
