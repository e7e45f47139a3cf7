"""`torch.compile(backend="thunkline")`, beside eager PyTorch."""

import gc
import weakref

import pytest

import thunkline as tl

torch = pytest.importorskip("torch")


def compiled(function, **settings):
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.compile(function, backend="thunkline", **settings)


@torch.no_grad()
def test_no_change_of_a_weight_is_missed_and_none_is_kept():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    fast, x, weight = compiled(module.eval()), torch.randn(2, 3, 9, 9), module[0].weight
    view = weight.detach().numpy()
    for change in (
        lambda: None,
        lambda: weight.data.mul_(2),
        lambda: view.fill(0.5),
        lambda: module[1].running_mean.add_(1),
        lambda: setattr(weight, "data", torch.randn_like(weight)),
        lambda: setattr(module[0], "bias", torch.nn.Parameter(torch.randn(8))),
    ):
        change()
        torch.testing.assert_close(fast(x), module(x))
    memory = weakref.ref(module[1].weight.untyped_storage())
    module[1].weight = torch.nn.Parameter(torch.ones(8))
    gc.collect()
    assert memory() is None


@torch.no_grad()
def test_a_transformer_takes_any_size_and_a_mask():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    fast = compiled(layer, dynamic=True)
    for shape in (2, 5), (3, 9), (4, 2):
        x, mask = torch.randn(*shape, 16), torch.arange(shape[1]) > torch.arange(shape[0])[:, None]
        torch.testing.assert_close(
            fast(x, src_key_padding_mask=mask), layer(x, src_key_padding_mask=mask)
        )


def test_views_strides_and_updates_are_pytorchs():
    def function(x, total):
        total += x.sum()
        y = x.T * 2
        return x[1:, ::2], y, y[0], *y.split(2), 3

    x, totals = torch.randn(3, 4), torch.zeros(2)
    ours, theirs = compiled(function)(x, totals[0]), function(x, totals[1])
    torch.testing.assert_close(ours, theirs, check_stride=True)
    torch.testing.assert_close(totals[0], totals[1])
    assert ours[0].data_ptr() == theirs[0].data_ptr() and ours[1].data_ptr() == ours[2].data_ptr()


def test_gradients_stay_with_pytorch():
    module, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    ours, theirs = (
        torch.autograd.grad(f(x).sum(), module.weight) for f in (compiled(module), module)
    )
    torch.testing.assert_close(ours, theirs)


def test_a_graph_that_draws_numbers_stays_with_pytorch_and_says_so():
    fast, x = compiled(lambda x: x + torch.rand_like(x)), torch.ones(5)
    with pytest.warns(tl.errors.PythonTaskWarning, match="draws from PyTorch's generator"):
        ours = fast(x)
    torch.manual_seed(0)
    torch.testing.assert_close(ours, x + torch.rand_like(x))


def test_an_error_is_pytorchs_and_later_calls_are_native():
    table = torch.randn(4, 2)
    fast = compiled(lambda i: table[i] + 1, options={"strict": True})
    with pytest.raises(IndexError, match="out of bounds"):
        fast(torch.tensor([9]))
    torch.testing.assert_close(fast(torch.tensor([3])), table[3:] + 1)
