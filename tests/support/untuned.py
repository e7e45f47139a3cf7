"""Models that no kernel was tuned on: every architecture through both exporters, and a few more."""

import functools

import numpy as np

from . import architectures, floats, models
from .architectures import ARCHITECTURES, EXPORTERS
from .graphs import make_model, node
from .workloads import Workload

LIMIT = 0.97


def _lstm(units):
    """Two layers, the first in both directions."""
    constants = {"join": np.array([0, 0, -1])}
    for n, (directions, inputs) in enumerate([(2, 80), (1, 2 * units)]):
        constants[f"w{n}"] = floats(directions, 4 * units, inputs) / np.float32(inputs**0.5)
        constants[f"r{n}"] = floats(directions, 4 * units, units) / np.float32(units**0.5)
        constants[f"b{n}"] = floats(directions, 8 * units) / 10
    nodes = [
        node("LSTM", "x w0 r0 b0", "h", hidden_size=units, direction="bidirectional"),
        node("Transpose", "h", "turned", perm=[0, 2, 1, 3]),
        node("Reshape", "turned join", "both"),
        node("LSTM", "both w1 r1 b1", "y", hidden_size=units),
    ]
    return make_model(nodes, {"x": (np.float32, ["steps", "batch", 80])}, "y", constants)


def _normalised_samples():
    nodes = [node("Conv", "x w", "c", strides=[5]), node("InstanceNormalization", "c s b", "y")]
    constants = {"w": floats(512, 1, 10), "s": floats(512), "b": floats(512)}
    return make_model(nodes, {"x": (np.float32, ["batch", 1, "samples"])}, "y", constants)


def _exported(name, exporter):
    path = functools.partial(models.architecture, name, exporter)
    return Workload(path, functools.partial(architectures.feeds_of, name), LIMIT, 1)


def _quantized(name, plain, scheme):
    path = functools.partial(models.quantized_file, name, plain.path, scheme)
    return Workload(path, plain.feeds, LIMIT, plain.calls, plain.path)


def _made(name, make, *shape):
    path = functools.partial(models.saved, name, make)
    return Workload(path, lambda: {"x": models.image(*shape)}, LIMIT, 2)


UNTUNED = {f"{name}-{way}": _exported(name, way) for name in ARCHITECTURES for way in EXPORTERS}
UNTUNED["conv-instance-norm"] = _made("conv-instance-norm", _normalised_samples, 1, 1, 48_000)
UNTUNED["mobilenet-v2-int8"] = _quantized("mobilenet-v2", UNTUNED["mobilenet-v2-script"], "qdq")
for _units in 128, 512:
    _plain = _made(f"lstm-{_units}", functools.partial(_lstm, _units), 200, 1, 80)
    UNTUNED[f"lstm-{_units}-int8"] = _quantized(f"lstm-{_units}", _plain, "int8")
