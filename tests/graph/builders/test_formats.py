"""Storage formats, against their definitions in NumPy."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, floats, task_names
from thunkline.graph.builders import build
from thunkline.graph.builders.formats import storage_format
from thunkline.graph.ir import Graph, constant
from thunkline.graph.tracing.recorder import graph
from thunkline.graph.tracing.tensor import Storage, Tensor


def blocks(x, axis):
    widths = [(0, -size % 16 * (other == axis)) for other, size in enumerate(x.shape)]
    return np.pad(x, widths).reshape(*x.shape[:axis], -1, 16, *x.shape[axis + 1 :])


FORMATS = {
    "NHWC": (lambda x: np.moveaxis(x, 1, -1), [(2, 5, 3), (1, 4, 3, 2)]),
    "NC1HWC0": (lambda x: np.moveaxis(blocks(x, 1), 2, -1), [(2, 19, 3), (1, 16, 2), (1, 3, 2, 2)]),
    "panels": (lambda x: blocks(x, 1).swapaxes(0, 1), [(3, 20), (2, 32)]),
}


def traced(function):
    """A function of values as an op, which a trace calls as it is."""

    class Op:
        __module__ = Tensor.__module__

        def __call__(self, *tensors):
            return Tensor(Storage(function(*(tensor.value for tensor in tensors))))

    return Op()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", FORMATS)
def test_storing_follows_the_definition_and_loading_undoes_it(name, device, options):
    form, (definition, shapes) = storage_format(name), FORMATS[name]
    store = tl.jit(traced(lambda x: form.store(graph(), x)), device=device, **options)
    load = tl.jit(traced(lambda s, x: form.load(graph(), s, x.shape)), device=device, **options)
    for x in (floats(*shape) for shape in shapes):
        assert_same(store(x), definition(x))
        assert_same(load(definition(x).copy(), x), x)


@pytest.mark.parametrize("name", FORMATS)
def test_a_constant_is_stored_without_a_node(name):
    definition, [shape, *_] = FORMATS[name]
    empty, x = Graph(), floats(*shape)
    assert_same(storage_format(name).store(empty, constant(x)).data, definition(x))
    assert not empty.nodes


def test_data_stays_blocked_between_two_kernels_and_its_padding_is_cleared():
    form = storage_format("NC1HWC0")

    @traced
    def two_steps(stored, x):
        first = form.load(graph(), build.apply(graph(), "add", stored, 1), x.shape)
        return build.apply(graph(), "negative", form.store(graph(), first))

    executable, definition = tl.jit(two_steps), FORMATS["NC1HWC0"][0]
    for channels, tasks in (32, 2), (19, 3):
        x = floats(1, channels, 5)
        assert_same(executable(definition(x).copy(), x), definition(-x - 1))
        assert len(task_names(executable, definition(x).copy(), x)) == tasks


def test_a_reported_shape_is_translated_back():
    assert storage_format("NHWC").logical_shape((1, 4, 5, 3), (1, 8, 9, 9)) == (1, 3, 4, 5)
    assert storage_format("NC1HWC0").logical_shape((1, 2, 5, 16), (2, 20, 9)) == (1, 20, 5)
    assert storage_format("panels").logical_shape((1, 5, 16), (9, 20)) == (5, 16)


def test_a_bad_name_or_rank_is_refused():
    with pytest.raises(tl.ThunklineError, match="among NHWC, NC1HWC0, panels, got 'NCHW8'"):
        storage_format("NCHW8")
    with pytest.raises(tl.ThunklineError, match="NC1HWC0 takes at least 3 axes, got 2"):
        storage_format("NC1HWC0").stored_shape(Graph(), (2, 3))
