"""How much memory a call needs, and that it is known, capped and given back."""

import gc
import os
import tracemalloc
import weakref

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, check, floats, run_python, task_names
from support.graphs import make_model, node
from thunkline.engine.native import cache
from thunkline.errors import OutOfMemoryError

X, W = floats(64, 8), tl.constant(floats(8, 256))


@tl.kernel(outputs=lambda x, seed: tl.desc(100 * x.size, x.dtype))
def spread(x, seed, out):
    out[:] = x.sum() + seed


@tl.kernel(outputs=lambda x, seed: tl.desc(100 * x.size, x.dtype))
def noise(x, seed, out):
    out[:] = np.random.random() + seed


@pytest.mark.parametrize(("kernel", "alive"), [(spread, 1), (noise, 4)])
def test_a_branch_is_finished_before_the_next_unless_the_order_would_show(kernel, alive):
    def function(x):
        wide = [kernel(x, seed) for seed in range(4)]
        return [tl.copy(part[:1]) for part in wide]

    assert tl.jit(function).memory(X)["cpu"] // (100 * X.nbytes) == alive
    assert tl.jit(function, optimize=False).memory(X)["cpu"] // (100 * X.nbytes) == 4


def test_reordered_nodes_give_the_same_result():
    def function(x, w):
        products = [np.tanh(x * scale) @ w for scale in (1, 2, 3)]
        x[0] = 0
        return sum((product @ w.T).sum(0) for product in products), x.sum()

    check(function, X, W, tolerance=1e-3, debug=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (lambda x, w: np.concatenate([x @ w, (x * 2) @ w]), 0),
        (lambda x, w: np.concatenate([np.exp(x), x.sum(1, keepdims=True)], axis=1), 0),
        (lambda x, w: np.concatenate([np.concatenate([x @ w, -x @ w]), abs(x) @ w]), 0),
        (lambda x, w: np.stack([x + 1, x @ w @ w.T]) * 2, 0),
        (lambda x, w: np.concatenate([x @ w, x], axis=1), 2),
        (lambda x, w: np.concatenate([y := x @ w, y]), 2),
        (lambda x, w: (np.concatenate([y := x @ w, y * 2]) + 1, y.sum()), 1),
    ],
)
def test_producers_write_into_a_concatenation_where_they_can(function, copies, device):
    x, w = floats(3, 2), floats(2, 5)
    assert task_names(function, x, w, device=device).count("copy (Concat)") == copies
    compiled = check(function, x, w, device=device, debug=True)
    check(function, x[:0], w, executable=compiled)


def test_attention_holds_no_score_matrices():
    attend = tl.jit(lambda q, k, v: tl.ops.softmax(q @ k.mT / 8) @ v)
    assert attend.memory(*[tl.desc((8, 12, 512, 64), np.float32)] * 3)["cpu"] < 512 * 512 * 4


def layers(x):
    return np.tanh(np.tanh(x @ W) @ W.T).sum(0)


def test_memory_is_known_before_the_run_and_is_what_the_limit_caps():
    report = tl.jit(layers).memory(tl.desc((1000, 8), np.float32))
    assert dict(report) == {"cpu": 1000 * (256 + 8) * 4}
    assert (report.outputs["cpu"], report.is_complete) == (32, True)
    assert report.weights["cpu"] >= 2 * W.nbytes
    assert "1,056,000" in str(report)
    x = floats(1000, 8)
    assert_same(tl.jit(layers, memory_limit=report["cpu"])(x), layers(x), 1e-3)
    limited = tl.jit(layers, memory_limit=report["cpu"] - 1)
    with pytest.raises(OutOfMemoryError, match=r"needs 1,056,000 bytes .* on cpu; .* is 1,055,999"):
        limited(x)
    assert_same(limited(X), layers(X), 1e-3)


def test_each_device_has_its_own_figure():
    report = tl.jit(layers, device="cuda").memory(X)
    assert (list(report), list(report.weights)) == (["cpu", "pinned", "cuda:0"], ["cuda:0"])
    assert report["cuda:0"] > 64 * 256 * 4 > report["pinned"] > report["cpu"]


def test_a_refused_call_allocates_nothing():
    limited = tl.jit(lambda x: tl.copy(np.exp(x)) * 2, memory_limit=1 << 20)
    limited(X)
    tracemalloc.start()
    with pytest.raises(OutOfMemoryError):
        limited(np.broadcast_to(np.float32(0), (1 << 14, 1 << 14)))
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


def test_the_limit_covers_loops_and_sizes_that_depend_on_data():
    def loop(x, n):
        return tl.repeat(n, lambda s: s @ s.T @ s, x)

    needed = tl.jit(loop).memory(X, 5)
    assert needed.is_complete
    tl.jit(loop, memory_limit=needed["cpu"])(X / 1e9, 5)
    with pytest.raises(OutOfMemoryError):
        tl.jit(loop, memory_limit=needed["cpu"] - 1)(X, 5)

    doubling = tl.jit(lambda x, n: tl.repeat(n, lambda s: np.tile(s, 2), x), memory_limit=100_000)
    assert not doubling.memory(X[0], 1).is_complete
    with pytest.raises(OutOfMemoryError, match="memory_limit is 100,000"):
        doubling(X[0], 40)
    assert doubling(X[0], 9).size == 8 << 9


RESIDENT = """
    import numpy as np, thunkline as tl

    def megabytes():
        return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
"""


@pytest.mark.linux
def test_the_source_of_a_packed_weight_goes_and_trim_and_close_give_the_rest_back(tmp_path):
    model = make_model(
        [node("MatMul", "x w", "t"), node("MatMul", "t v", "y")],
        {"x": (np.float32, None)},
        "y",
        # No 16-bit float holds these, so they stay as wide.
        {"w": np.full((1024, 16384), 257 << 8, "f4"), "v": np.ones((16384, 4), "f4")},
    )
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    script = (
        RESIDENT
        + """
    x = np.ones((800, 1024), "f4")
    tl.load("m.onnx", threads=1)(x[:1])
    start, model = megabytes(), tl.load("m.onnx", threads=1)
    calls = lambda: model(x[:1]), lambda: model(x[0]), lambda: model(x)
    for step in *calls, model.trim, model.close:
        result = step()
        assert result is None or (result == 257 << 32).all()
        print(megabytes() - start)
    """
    )
    megabytes = list(map(int, run_python(script, cwd=tmp_path).split()))
    # The packed weight has 64 MB, for both variants, and the large call's arena has 50.
    np.testing.assert_allclose(megabytes, [64, 64, 114, 64, 0], atol=12)


def test_only_the_latest_variants_are_kept(monkeypatch):
    monkeypatch.setattr("thunkline.engine.api.plans.MOST_VARIANTS", 3)
    scaled = tl.jit(lambda x, factor: x * factor, static="factor")
    plans = []
    for factor in [*range(2, 9)] * 2:
        assert_same(scaled(X, factor), X * factor)
        plans.append(weakref.ref(scaled._plans.loaded[-1]))
    gc.collect()
    assert [plan() is not None for plan in plans] == [False] * 11 + [True] * 3


def test_the_disk_cache_is_bounded_and_spares_other_files(monkeypatch, tmp_path):
    monkeypatch.setenv("THUNKLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("THUNKLINE_CACHE_BYTES", "2500")
    for age, name in enumerate(["a" * 64, "b" * 64, "notes.txt"], 1):
        (tmp_path / name).write_bytes(bytes(1000))
        os.utime(tmp_path / name, (1e9 / age, 1e9 / age))
    cache.write("c" * 64, bytes(1000))
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "n"]
