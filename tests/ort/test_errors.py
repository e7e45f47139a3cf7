"""An error is Thunkline's, and of the class that ONNX Runtime raises there."""

import builtins
import contextlib
import pickle

import numpy as np
import onnxruntime
import pytest

from support import floats, i64
from support.graphs import make_model, node
from thunkline import errors, ort

X = floats(2, 3)
FEEDS = {"x": X, "k": i64([0]), "v": X}


@contextlib.contextmanager
def raises(engine, name, own=errors.ThunklineError):
    """Ours is also of the real class, since the real package has been imported."""

    def named(module):
        return getattr(module.capi.onnxruntime_pybind11_state, name, None) or vars(builtins)[name]

    with pytest.raises(named(engine)) as caught:
        yield
    assert isinstance(caught.value, named(onnxruntime))
    assert isinstance(caught.value, own) == (engine is ort)


@pytest.fixture
def session(engine):
    inputs = {"x": (np.float32, ["n", 3]), "k": (np.int64, [None]), "v": (np.float32, ["m", 3])}
    model = make_model([node("Gather", "x k", "g"), node("Add", "x v", "a")], inputs, "g a")
    return engine.InferenceSession(model.SerializeToString())


def test_there_is_a_class_for_each_real_one():
    ours, real = (
        {
            name
            for name, item in vars(module.capi._pybind_state).items()
            if isinstance(item, type) and issubclass(item, Exception)
        }
        for module in (ort, onnxruntime)
    )
    assert ours == real


def foreign_model(domain):
    model = make_model([node("Unheard", "x", "y", domain=domain)], {"x": X}, "y")
    model.opset_import.add(domain="a.b", version=1)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("source", "name", "own"),
    [
        ("absent.onnx", "NoSuchFile", errors.ModelError),
        (b"not a model", "InvalidProtobuf", errors.ModelError),
        (foreign_model("")[:20], "InvalidProtobuf", errors.ModelError),
        (b"", "InvalidArgument", errors.ModelError),
        (3, "TypeError", errors.ModelError),
        (foreign_model(""), "InvalidGraph", errors.UnsupportedError),
        (foreign_model("a.b"), "Fail", errors.UnsupportedError),
    ],
    ids=["absent", "text", "cut short", "empty", "a number", "operator", "domain"],
)
def test_a_model_that_does_not_load(engine, source, name, own):
    with raises(engine, name, own):
        engine.InferenceSession(source)


@pytest.mark.parametrize(
    ("feeds", "name"),
    [
        ({"x": X}, "ValueError"),
        (FEEDS | {"w": X}, "InvalidArgument"),
        (FEEDS | {"x": X.astype(np.float64)}, "InvalidArgument"),
        (FEEDS | {"x": X[0]}, "InvalidArgument"),
        (FEEDS | {"x": X[:, :2]}, "InvalidArgument"),
        (FEEDS | {"k": i64([7])}, "InvalidArgument"),
        (FEEDS | {"v": floats(5, 3)}, "Fail"),
    ],
    ids=["missing", "unknown", "dtype", "rank", "size", "index", "broadcast"],
)
def test_feeds_that_do_not_run(engine, session, feeds, name):
    with raises(engine, name, errors.InputError):
        session.run(None, feeds)
    values = {key: engine.OrtValue.ortvalue_from_numpy(array) for key, array in feeds.items()}
    with raises(engine, name, errors.InputError):
        session.run_with_ort_values(None, values)


def test_a_feed_of_the_wrong_type_is_told_from_a_node_that_fails(engine, session):
    with pytest.raises(engine.capi._pybind_state.InvalidArgument) as caught:
        session.run(None, FEEDS | {"x": X[0]})
    assert not isinstance(caught.value, engine.capi._pybind_state.Fail)


def test_other_bad_calls(engine, session):
    with raises(engine, "InvalidArgument", errors.InputError):
        session.run(["x"], FEEDS)
    with raises(engine, "AttributeError"):
        session.run_with_ort_values(None, FEEDS)
    with raises(engine, "RuntimeError"):
        engine.RunOptions().get_run_config_entry("absent")
    with raises(engine, "RuntimeError", errors.InputError):
        engine.SessionOptions().get_session_config_entry("absent")
    with raises(engine, "Fail"):
        engine.SessionOptions().register_custom_ops_library("absent.so")


def test_no_run_starts_while_its_options_say_to_terminate(engine, session):
    options = engine.RunOptions()
    options.terminate = True
    with raises(engine, "Fail"):
        session.run(None, FEEDS, options)
    options.terminate = False
    assert len(session.run(None, FEEDS, options)) == 2


def test_an_error_comes_out_of_a_pickle_with_its_classes(engine, session):
    with pytest.raises(Exception, match="7") as caught:
        session.run(None, FEEDS | {"k": i64([7])})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, str(caught.value))


def test_an_initializer_of_another_shape_is_refused(engine):
    model = make_model([node("Add", "x w", "y")], {"x": X}, "y", {"w": X})
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].data_location = 1
    model.graph.initializer[0].external_data.add(key="location", value="data")
    options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(X[0])
    options.add_external_initializers(["w"], [value])
    with raises(engine, "Fail", errors.InputError):
        engine.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(
    ("make", "right", "misspelt"),
    [
        (lambda engine: engine.SessionOptions(), "intra_op_num_threads", "intra_op_num_thread"),
        (lambda engine: engine.RunOptions(), "log_severity_level", "log_severity"),
        (lambda engine: engine.OrtArenaCfg({}), "max_mem", "max_memory"),
    ],
)
@pytest.mark.parametrize("engine", [onnxruntime, ort], ids=["theirs", "ours"])
def test_a_misspelt_option_is_an_attribute_error(engine, make, right, misspelt):
    setattr(options := make(engine), right, 1)
    assert getattr(options, right) == 1
    with pytest.raises(AttributeError, match=misspelt):
        setattr(options, misspelt, 1)


def test_stored_options_with_a_misspelt_attribute_open():
    stored = b"cthunkline.ort\nSessionOptions\n)\x81}(Vlogid\nVours\nVintra_op_num_thread\nK\x01ub."
    for options in (opened := pickle.loads(stored)), pickle.loads(pickle.dumps(opened)):
        assert (options.logid, options.intra_op_num_threads) == ("ours", 0)
