"""`torch.compile` with Thunkline's back end, beside eager PyTorch and Inductor."""

import pytest

from support import architectures

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def perceptron():
    layers = [x for n in (784, 256) for x in (torch.nn.Linear(n, 256), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, 10)).eval(), [torch.randn(32, 784)]


def architecture(name):
    pytest.importorskip("transformers")
    feeds = architectures.feeds_of(name).values()
    return architectures.module_of(name), list(map(torch.from_numpy, feeds))


@pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)
@pytest.mark.parametrize("name", ["bert", "resnet", "perceptron"])
def test_torch_compile(gate, benchmark, name, threads):
    """`torch.compile`, beside eager PyTorch and Inductor."""
    torch.set_num_threads(threads)
    torch.compiler.reset()
    module, inputs = perceptron() if name == "perceptron" else architecture(name)
    ours = torch.compile(module, backend="thunkline", options={"strict": True})
    peers = {"eager": (module, 0.8), "inductor": (torch.compile(module), 1.0)}

    def measure(peer):
        torch.testing.assert_close(ours(*inputs), peer(*inputs), atol=1e-3, rtol=1e-3)
        return gate.ratio(lambda: ours(*inputs), lambda: peer(*inputs), threads > 1)

    with torch.no_grad():
        figures = benchmark.pedantic(
            lambda: {n: (measure(x), most) for n, (x, most) in peers.items()}
        )
    gate.require_all(figures)
