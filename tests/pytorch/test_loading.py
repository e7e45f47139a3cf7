"""`tl.load` of PyTorch's modules and programs, beside PyTorch."""

import collections
import pickle

import numpy as np
import pytest

import thunkline as tl

torch = pytest.importorskip("torch")
Scores = collections.namedtuple("Scores", "best all")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Dropout()
        self.features = torch.nn.Sequential(*layers)

    def forward(self, image, extra, factor):
        scores = self.features(image).mean((2, 3)) * factor + extra["bias"]
        if image.shape[2] > 8:
            scores = -scores
        return {"scores": Scores(scores.argmax(1), scores), "batch": image.shape[0], "none": None}


def arguments(batch, height, factor=2):
    return torch.randn(batch, 3, height, 7), {"bias": torch.randn(batch, 8)}, factor


@pytest.fixture(scope="module")
def loaded():
    module = Network()
    model = tl.load(module, example=arguments(1, 10))
    assert all(part.training for part in module.modules())
    return model, module.eval()


@pytest.mark.parametrize(("batch", "height"), [(1, 10), (5, 12)])
def test_a_module_is_called_as_it_is_for_inference_at_any_size(loaded, batch, height):
    (model, module), given = loaded, arguments(batch, height)
    for each in model, pickle.loads(pickle.dumps(model)):
        result = each(*given)
        torch.testing.assert_close(result, module(*given))
        assert type(result["scores"]) is Scores and type(result["batch"]) is int
    assert given[0].untyped_storage().resizable()


def test_arrays_give_arrays_and_reports_take_the_modules_arguments(loaded):
    (model, module), (image, extra, factor) = loaded, arguments(2, 9)
    expected = module(image, extra, factor)["scores"].all.detach()
    scores = model(image.numpy(), {"bias": extra["bias"].numpy()}, factor)["scores"].all
    assert type(scores) is np.ndarray
    torch.testing.assert_close(torch.from_numpy(scores), expected)
    assert any("Conv" in task.name for task in model.explain(image, extra, factor).tasks)
    torch.testing.assert_close(model.profile(image, extra, factor).result["scores"].all, expected)
    feeds = dict(zip([port.name for port in model.inputs], [image, extra["bias"]], strict=True))
    torch.testing.assert_close(list(model.run(feeds).values())[1], expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: arguments(1, 8), r"sizes that its export allows: image.size\(\)\[2\] >"),
        (lambda: arguments(1, 10, factor=3), "expected 2 as in its example, got 3"),
        (lambda: arguments(1, 10)[:2], "which has 3 by position"),
    ],
)
def test_a_call_that_the_export_does_not_cover_is_refused(loaded, given, message):
    with pytest.raises(tl.errors.InputError, match=message):
        loaded[0](*given())


def test_programs_load_and_keep_the_weights_of_that_time():
    module, x = torch.nn.Linear(4, 3).bfloat16(), torch.randn(2, 4).bfloat16()
    program = torch.export.export(module, (), {"input": x})
    models = [tl.load(program), tl.load(torch.onnx.export(program, verbose=False))]
    expected = module(x)
    module.weight.data.zero_()
    for model in models:
        torch.testing.assert_close(model(input=x), expected, atol=0.02, rtol=0.02)
    out = torch.empty_like(expected)
    assert models[0](input=x, out=out) is out
    torch.testing.assert_close(out, models[0](input=x))


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (Branching, None, "example=: expected the arguments of one call of Branching"),
        (Branching, [np.ones(2)], "PyTorch cannot export Branching: .*data-dependent"),
        (Counting, [np.ones(2)], "changes calls in place.*torch.compile"),
    ],
)
def test_what_cannot_be_loaded_says_why(module, example, message):
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(module(), example=example)


def test_jit_of_a_module_leaves_it_to_pytorch_and_names_the_ways_to_compile_it():
    module, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    with pytest.warns(tl.errors.PythonTaskWarning, match=r"tl\.load\(module, example="):
        assert torch.equal(tl.jit(module)(x), module(x))
    with pytest.raises(tl.errors.TraceError, match='backend="thunkline"'):
        tl.jit(module, strict=True)
