"""MiniLM's network with random weights, for machines that can download nothing."""

import numpy as np

import thunkline as tl
from support import floats

VOCABULARY, WIDTH, HEADS, LAYERS = 30522, 384, 12, 6


def random_weights(dtype):
    """Tables of tokens and positions, a norm, and for each layer six products and two norms."""
    seeds = iter(range(1000))

    def tensor(*shape, scale=0.1):
        return (floats(*shape, seed=next(seeds)) * scale).astype(dtype)

    def linear(inputs=WIDTH, outputs=WIDTH):
        return tensor(inputs, outputs, scale=inputs**-0.5), tensor(outputs)

    def norm():
        return 1 + tensor(WIDTH), tensor(WIDTH)

    def layer():
        attention = [linear() for _ in range(4)]
        return *attention, norm(), linear(outputs=4 * WIDTH), linear(4 * WIDTH), norm()

    return tensor(VOCABULARY, WIDTH), tensor(512, WIDTH), norm(), *(layer() for _ in range(LAYERS))


def network(weights, take, linear, norm, attend, gelu):
    tokens, positions, first_norm, *layers = weights

    def encode(ids, mask):
        x = norm(take(tokens, ids) + positions[: ids.shape[1]], *first_norm)
        for *projections, mix, second_norm, up, down, third_norm in layers:
            split = (*x.shape[:2], HEADS, WIDTH // HEADS)
            q, k, v = (linear(x, *w).reshape(split).swapaxes(1, 2) for w in projections)
            mixed = attend(q, k, v, mask).swapaxes(1, 2).reshape(x.shape)
            x = norm(x + linear(mixed, *mix), *second_norm)
            x = norm(x + linear(gelu(linear(x, *up)), *down), *third_norm)
        return x

    return encode


def in_numpy(weights):
    def attend(*operands):
        q, k, v, mask = (x.astype(np.float32) for x in operands)
        scores = q @ k.mT * (WIDTH // HEADS) ** -0.5 + mask
        return (tl.ops.softmax(scores) @ v).astype(operands[0].dtype)

    def take(table, ids):
        return tl.ops.take(table, ids, 0)

    def fixed(item):
        return tuple(map(fixed, item)) if type(item) is tuple else tl.constant(item)

    return network(
        fixed(weights), take, lambda x, w, b: x @ w + b, tl.ops.layer_norm, attend, tl.ops.gelu
    )


def in_pytorch(weights, device):
    import torch
    from torch.nn import functional

    def moved(item):
        return tuple(map(moved, item)) if type(item) is tuple else torch.from_numpy(item).to(device)

    encode = network(
        moved(weights),
        lambda table, ids: functional.embedding(ids, table),
        lambda x, w, b: functional.linear(x, w.T, b),
        lambda x, scale, bias: functional.layer_norm(x, (WIDTH,), scale, bias),
        functional.scaled_dot_product_attention,
        functional.gelu,
    )
    return torch.inference_mode()(encode)
