"""Seeded graphs over the CPU and the GPUs. They hold small integers, so results are exact."""

import random

import numpy as np

import thunkline as tl
from support import assert_same
from support.devices import to_device
from thunkline.engine.cuda.driver import driver


@tl.kernel(inplace="x")
def bump(x):
    x += 1


def updated(a, b):
    a = a + 0
    a[1:] = b[:-1]
    return a


def bumped(a, b):
    a = a - b
    bump(a)
    return a


STEPS = [
    *(lambda a, b: a + b, lambda a, b: a - b[::-1], lambda a, b: np.maximum(a.T, b)),
    *(lambda a, b: a.sum(0) + b, lambda a, b: np.concatenate([a[:1], b[1:]]), updated, bumped),
    *(lambda a, b: tl.copy(a), lambda a, b: a[np.zeros_like(b[0], np.int64)], lambda a, b: a.T),
]


def check_random_graph(seed):
    generator, gpus = random.Random(seed), [f"cuda:{n}" for n in range(min(driver().count, 2))]
    devices = ["cpu", *gpus]
    recipe = [
        (
            generator.choice(STEPS),
            generator.choices(range(3 + n), k=2),
            generator.choice([None, "on_device", "device_copy"]),
            generator.choice(devices),
        )
        for n in range(generator.randint(2, 8))
    ]
    chosen, updates = generator.choices(range(3 + len(recipe)), k=2), generator.random() < 0.3

    def function(*inputs, placed=True):
        values = list(inputs)
        for step, operands, how, device in recipe:
            value = step(*(values[i] for i in operands))
            values.append(getattr(tl, how)(value, device) if how and placed else value)
        results = [values[i] * 1 for i in (*chosen, -1)]
        if updates:
            values[0] += values[-1]
        return results

    options = {"device": generator.choice([None, *devices]), "optimize": generator.random() < 0.7}
    executable = tl.jit(function, debug=generator.random() < 0.3, **options)
    reference = tl.jit(lambda *inputs: function(*inputs, placed=False), optimize=False)
    homes = generator.choices(["cpu", *devices], k=3)
    if driver().simulator:
        driver().simulator.streams.random.seed(seed)
    for side in 2, 7:
        arrays = list(np.random.default_rng([seed, side]).integers(-3, 4, (3, side, side)))
        given = [
            a.copy() if home == "cpu" else to_device(a, home)
            for a, home in zip(arrays, homes, strict=True)
        ]
        results = [*executable(*given), *given]
        executable.synchronize()
        on_host = [x if isinstance(x, np.ndarray) else x.copy_to_host() for x in results]
        assert_same(on_host, [*reference(*arrays), *arrays])
