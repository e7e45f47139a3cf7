"""`OrtValue` and `IOBinding`. The real engine is the reference on the CPU, and NumPy on a GPU."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto

import thunkline as tl
from support import assert_same, floats, i64
from support.devices import to_device
from support.graphs import make_model, node
from thunkline import ort
from thunkline.engine.cuda.driver import driver

CUDA = "CUDAExecutionProvider"
X, K = floats(2, 3), i64([-4, 5])
Y, J = np.maximum(-X, 0), abs(K)


def session_of(engine, nodes, inputs, outputs, **options):
    return engine.InferenceSession(
        make_model(nodes, inputs, outputs).SerializeToString(), **options
    )


def bound(session, **feeds):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    return binding


def bind_memory(bind, name, array):
    bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)


def test_a_value_shares_the_memory_of_its_array(engine):
    value = engine.OrtValue.ortvalue_from_numpy(x := X.copy())
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 24)
    assert (value.has_value(), value.is_tensor()) == (True, True)
    assert (value.is_tensor_sequence(), value.is_sparse_tensor()) == (False, False)
    views = value.numpy(), np.asarray(value)
    assert {value.data_ptr(), *(view.ctypes.data for view in views)} == {x.ctypes.data}
    value.update_inplace(2 * X.ravel())
    assert_same(x, 2 * X)
    value.update_inplace(engine.OrtValue.ortvalue_from_numpy(X))
    assert_same(x, X)


def test_values_are_made_from_strides_shapes_bits_and_dlpack(engine):
    value = engine.OrtValue
    assert_same(value.ortvalue_from_numpy(X.T).numpy(), X.T)
    assert value.ortvalue_from_numpy(np.array(1.5)).shape() == []
    for kind in np.int64, TensorProto.INT64:
        empty = value.ortvalue_from_shape_and_type([4, 1], kind).numpy()
        assert (empty.shape, empty.dtype) == ((4, 1), np.int64)
    bits = np.ones(2, np.uint16)
    narrow = value.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
    assert (narrow.data_type(), narrow.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    capsule = value.ortvalue_from_numpy(x := X.copy())._ortvalue.to_dlpack()
    for source in x, capsule:
        (shared := value.from_dlpack(source)).update_inplace(x + 1)
        assert shared.data_ptr() == x.ctypes.data
    assert_same(x, X + 1 + 1)
    assert shared.__dlpack_device__() == (1, 0)
    assert np.from_dlpack(shared).ctypes.data == x.ctypes.data


@pytest.mark.parametrize(
    "call",
    [
        lambda value: value.ortvalue_from_numpy(np.array(["a"])),
        lambda value: value.ortvalue_from_numpy([1.0]),
        lambda value: value.ortvalue_from_shape_and_type([-3], np.float32),
        lambda value: value.ortvalue_from_numpy(X.copy()).update_inplace(X[0]),
        lambda value: value.from_dlpack(X.T),
    ],
    ids=["strings", "list", "negative", "size", "strided"],
)
def test_a_bad_value_is_a_runtime_error(engine, call):
    with pytest.raises(RuntimeError) as caught:
        call(engine.OrtValue)
    assert isinstance(caught.value, tl.ThunklineError) == (engine is ort)


def test_memory_that_the_engines_lay_out_differently_is_refused():
    with pytest.raises(tl.ThunklineError, match="ONNX Runtime packs it"):
        ort.OrtValue.ortvalue_from_shape_and_type([4], TensorProto.INT4)


def test_values_go_in_and_come_out_of_runs(engine, path):
    session = engine.InferenceSession(path)
    x, k = map(engine.OrtValue.ortvalue_from_numpy, (X, K))
    assert_same(session.run(None, {"x": x, "k": K}), [Y, J])
    results = session.run_with_ort_values(["j", "y"], {"x": x, "k": k})
    assert_same([value.numpy() for value in results], [J, Y])
    state = engine.capi._pybind_state
    feeds, fetches = state.OrtValueVector(), state.OrtValueVector()
    feeds.push_back(x._get_c_value()), feeds.push_back(k._get_c_value())
    cpu = state.OrtDevice(state.OrtDevice.cpu(), state.OrtDevice.default_memory(), 0)
    session.run_with_ortvaluevector(engine.RunOptions(), ["x", "k"], feeds, ["y"], fetches, [cpu])
    assert_same([value.numpy() for value in fetches], [Y])


def test_a_binding_reads_and_writes_the_callers_memory(engine, path):
    session, x, y, j = engine.InferenceSession(path), X.copy(), np.zeros_like(Y), np.zeros_like(J)
    binding = bound(session, k=K)
    bind_memory(binding.bind_input, "x", x)
    binding.bind_ortvalue_output("j", engine.OrtValue.ortvalue_from_numpy(j))
    bind_memory(binding.bind_output, "y", y)
    for _ in range(2):
        x *= -2
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_same([j, y], [J, np.maximum(-x, 0)])
    for values in binding.get_outputs(), binding._iobinding.get_outputs():
        assert [value.data_ptr() for value in values] == [j.ctypes.data, y.ctypes.data]
    assert_same(copies := binding.copy_outputs_to_cpu(), [j, y])
    assert not np.shares_memory(copies[1], y)


def test_an_output_without_memory_keeps_that_of_its_first_run(engine, path):
    session, j = engine.InferenceSession(path), np.zeros_like(J)
    binding = bound(session, x=X, k=K)
    binding.bind_output("y")
    bind_memory(binding.bind_output, "j", j)
    assert not binding.get_outputs()[0].has_value()
    session.run_with_iobinding(binding)
    assert_same([(y := binding.get_outputs()[0].numpy()), j], [Y, J])
    binding.bind_cpu_input("x", -X)
    session.run_with_iobinding(binding)
    assert_same(y, np.maximum(X, 0))
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [Y[:1]])


def test_a_state_may_be_bound_as_both_input_and_output(engine):
    session = session_of(engine, [node("Add", "s s", "t")], {"s": X}, "t")
    binding, state = session.io_binding(), engine.OrtValue.ortvalue_from_numpy(X.copy())
    binding.bind_ortvalue_input("s", state), binding.bind_ortvalue_output("t", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_same(state.numpy(), 8 * X)


@pytest.mark.parametrize("others", [[], ["y"]])
def test_memory_for_a_size_that_depends_on_data_must_fit_exactly(engine, others):
    nodes = [node("NonZero", "x", "z"), node("Neg", "x", "y")]
    session = session_of(engine, nodes, {"x": X}, "z y")

    def run(columns):
        binding, z = bound(session, x=Y), np.zeros((2, columns), np.int64)
        bind_memory(binding.bind_output, "z", z)
        for name in others:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        return z

    assert_same(run(count := np.count_nonzero(Y)), np.array(Y.nonzero()))
    for columns in count - 1, count + 1:
        with pytest.raises(RuntimeError):
            run(columns)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda binding: binding.clear_binding_inputs(),
        lambda binding: binding.clear_binding_outputs(),
        lambda binding: binding.bind_cpu_input("w", X),
        lambda binding: binding.bind_cpu_input("x", K),
        lambda binding: binding.bind_output("w"),
        lambda binding: bind_memory(binding.bind_output, "y", WRONG),
        lambda binding: bind_memory(binding.bind_output, "j", WRONG[0]),
    ],
    ids=["no input", "no output", "input", "input's dtype", "output", "shape", "output's dtype"],
)
def test_a_bad_binding_is_a_runtime_error(engine, path, spoil):
    binding = bound(session := engine.InferenceSession(path), x=X, k=K)
    binding.bind_output("y")
    with pytest.raises(RuntimeError) as caught:
        spoil(binding), session.run_with_iobinding(binding)
    assert isinstance(caught.value, tl.errors.InputError) == (engine is ort)
    assert not WRONG.any()


WRONG = np.zeros((3, 3), np.float32)


def test_a_binding_needs_its_session_and_the_shape_of_its_memory(engine, path):
    session, other = (engine.InferenceSession(path) for _ in range(2))
    with pytest.raises(ValueError, match="session"):
        other.run_with_iobinding(session.io_binding())
    with pytest.raises(ValueError, match="shape"):
        session.io_binding().bind_output("y", buffer_ptr=X.ctypes.data)


def test_a_null_address_is_refused_unless_it_is_for_no_elements(path):
    binding = bound(session := ort.InferenceSession(path), k=K)
    with pytest.raises(tl.ThunklineError, match="got a null address"):
        binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0)
    binding.bind_input("x", "cpu", 0, np.float32, [0, 3], 0)
    binding.bind_output("y", "cpu", 0, np.float32, [0, 3], 0)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [Y[:0]])


@pytest.mark.parametrize("has_memory", [True, False])
def test_bound_memory_is_not_copied(path, has_memory):
    session, x, j = ort.InferenceSession(path), floats(1 << 18, 3), np.zeros_like(J)
    binding, y = bound(session, x=x, k=K), np.zeros_like(x)

    def run():
        bind_memory(binding.bind_output, "y", y)
        bind_memory(binding.bind_output, "j", j) if has_memory else binding.bind_output("j")
        session.run_with_iobinding(binding)

    run(), y.fill(0)
    tracemalloc.start()
    try:
        run()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()
    assert_same(y, np.maximum(-x, 0))


def on_gpu(array, ordinal=0):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda", ordinal)


@pytest.mark.simulator
def test_a_value_on_a_gpu_is_updated_copied_and_shared():
    value, other = on_gpu(X), ort.OrtValue.ortvalue_from_shape_and_type([6], np.float32, "cuda", 1)
    address = value.data_ptr()
    assert (value.device_name(), driver().device_of(other.data_ptr())) == ("cuda", "cuda:1")
    assert_same(value.numpy(), X)
    value.update_inplace(np.asfortranarray(2 * X))
    ort.copy_tensors([value], [other])
    assert_same(other.numpy(), 2 * X.ravel())
    assert (value.data_ptr(), other.__dlpack_device__()) == (address, (2, 1))
    for source in other, other.__dlpack__():
        shared = ort.OrtValue.from_dlpack(source)
        assert (shared.data_ptr(), shared.__dlpack_device__()) == (other.data_ptr(), (2, 1))
    assert on_gpu(X[:0]).numpy().shape == (0, 3)


@pytest.mark.simulator
def test_runs_take_values_on_a_gpu(path):
    session, feeds = ort.InferenceSession(path, providers=[CUDA]), {"x": on_gpu(X), "k": on_gpu(K)}
    assert_same(results := session.run(None, feeds), [Y, J])
    assert {type(result) for result in results} == {np.ndarray}
    results = session.run_with_ort_values(None, feeds)
    assert [value.device_name() for value in results] == ["cuda", "cuda"]
    assert_same([value.numpy() for value in results], [Y, J])


@pytest.mark.simulator
@pytest.mark.parametrize("has_memory", [True, False])
@pytest.mark.parametrize("stream", [False, True])
def test_a_binding_on_a_gpu_moves_nothing(path, simulator, monkeypatch, has_memory, stream):
    handle = driver().gpu("cuda:0").new_stream()
    settings = {"user_compute_stream": handle.value} if stream else {}
    session = ort.InferenceSession(path, providers=[(CUDA, settings)])
    binding, x, y = session.io_binding(), to_device(X), on_gpu(0 * Y)
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.__cuda_array_interface__["data"][0])
    binding.bind_ortvalue_input("k", on_gpu(K))
    with monkeypatch.context() as patch:
        patch.setattr(ort.memory, "copy", lambda *args: pytest.fail("a tensor was copied"))
        for _ in range(2):  # The first run uploads constants.
            binding.bind_ortvalue_output("y", y) if has_memory else binding.bind_output("y", "cuda")
            binding.bind_output("j", "cuda")
            simulator.calls.clear()
            session.run_with_iobinding(binding)
    assert not [name for name in map(str, simulator.calls) if "Memcpy" in name]
    outputs = binding.get_outputs()
    assert [value.device_name() for value in outputs] == ["cuda", "cuda"]
    assert (outputs[0].data_ptr() == y.data_ptr()) == has_memory
    assert_same(binding.copy_outputs_to_cpu(), [Y, J])


@pytest.mark.simulator
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_each_output_arrives_on_the_device_that_it_is_bound_to(source, target):
    nodes = [node("Neg", "x", "y"), node("NonZero", "x", "z")]
    session = session_of(ort, nodes, {"x": X}, "y z", providers=[CUDA])
    for name, expected in ("y", -Y), ("z", np.array(Y.nonzero())):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(Y, source))
        binding.bind_output(name, target)
        session.run_with_iobinding(binding)
        [value] = binding.get_outputs()
        assert_same((value.device_name(), value.numpy()), (target, expected))
    binding.bind_ortvalue_output("z", on_gpu(np.zeros((2, 9), np.int64)))
    with pytest.raises(tl.errors.InputError, match=r"got int64\[2,9\]"):
        session.run_with_iobinding(binding)


@pytest.mark.simulator
def test_a_bad_index_on_a_gpu_is_raised_by_its_own_run():
    session = session_of(ort, [node("Gather", "x k", "y")], {"x": X, "k": K}, "y", providers=[CUDA])
    with pytest.raises(ort.capi._pybind_state.InvalidArgument, match="out of range"):
        session.run_with_ort_values(None, {"x": on_gpu(X), "k": on_gpu(K)})


@pytest.mark.simulator
def test_a_run_that_is_told_not_to_wait_leaves_its_error_to_the_binding():
    session = session_of(ort, [node("Gather", "x k", "y")], {"x": X, "k": K}, "y", providers=[CUDA])
    binding, options = session.io_binding(), ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    binding.bind_ortvalue_input("x", on_gpu(X)), binding.bind_ortvalue_input("k", on_gpu(K))
    binding.bind_ortvalue_output("y", on_gpu(Y))
    session.run_with_iobinding(binding, options)
    with pytest.raises(RuntimeError, match="out of range"):
        binding.synchronize_outputs()
    with pytest.raises(RuntimeError, match="out of range"):
        session.run_with_iobinding(binding)
