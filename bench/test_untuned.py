"""Models that no kernel was tuned on, beside ONNX Runtime and OpenVINO. They print worst first."""

import statistics

import pytest

import thunkline as tl
from support import models
from support.architectures import ARCHITECTURES
from support.untuned import LIMIT, UNTUNED

pytestmark = pytest.mark.slow
THREADS = pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)
CONVOLUTIONAL = [f"{name}-script" for name, x in ARCHITECTURES.items() if x.is_convolutional]


@THREADS
def test_untuned_models(gate, benchmark, threads):
    """Untuned models, beside ONNX Runtime."""

    def measure():
        return {
            name: gate.ratio(*x.contestants(threads), threads > 1) for name, x in UNTUNED.items()
        }

    ratios = benchmark.pedantic(measure)
    mean = statistics.geometric_mean(ratios.values())
    gate.require_all(
        {
            "median": (statistics.median(ratios.values()), 0.8),
            "worst": (max(ratios.values()), LIMIT),
        },
        note=f"geometric mean {mean:.3f}",
        parts=ratios,
    )


@THREADS
def test_convolutional_networks_beside_openvino(gate, benchmark, threads):
    """The slowest untuned convolutional network, beside OpenVINO in float32."""
    openvino = pytest.importorskip("openvino")
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}

    def ratio(workload):
        path, feeds, core = workload.path(), workload.feeds(), openvino.Core()
        network = core.read_model(path)
        network.reshape({name: x.shape for name, x in feeds.items()})
        peer, ours = core.compile_model(network, "CPU", settings), tl.load(path, threads=threads)
        models.assert_agrees(ours.run(feeds), peer(feeds).values(), 1e-3)
        return gate.ratio(lambda: ours.run(feeds), lambda: peer(feeds), threads > 1)

    ratios = benchmark.pedantic(lambda: {name: ratio(UNTUNED[name]) for name in CONVOLUTIONAL})
    gate.require_each(ratios, at_most=1.05)
