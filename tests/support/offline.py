"""Compiles the kernels of a graph for a GPU that is not there. Not for a simulator process."""

import json
import re

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda

import thunkline as tl
from thunkline.engine.cuda import driver, images, ranges
from thunkline.engine.cuda.simulator import SimulatedDriver
from thunkline.engine.native.loader import Loaded
from thunkline.engine.tasks.steps import ByValue, Launch
from thunkline.graph.numpy_api.ufuncs import FUSED
from thunkline.graph.ops import FUNCTIONS


@cuda.jit(device=True)
def bounded(value):
    return min(value, 3.0)


@tl.kernel(outputs=lambda x, *rest: tl.like(x), launch=lambda x, *rest: (x.shape[0], 32, 128))
@cuda.jit(fastmath=True)
def scale(x, factor, count, flag, out):
    shared = cuda.shared.array(0, np.float32)
    shared[cuda.threadIdx.x] = bounded(x[0, 0] * factor)
    cuda.syncthreads()
    if flag:
        cuda.atomic.add(out, (0, 0), shared[0] + count)


@tl.kernel(
    outputs=lambda x, bias: tl.desc(tl.at_most(x.size), x.dtype),
    optional="bias",
    zeroed="out",
    tiling=lambda x, bias: tl.Tiling(2, data=(x.size, 0.5)),
)
@cuda.jit
def positives(x, bias, out, sizes, size, factor):
    for i in range(cuda.grid(1), size, cuda.gridsize(1)):
        if x[i] > 0:
            out[cuda.atomic.add(sizes, 0, 1)] = x[i] * factor if bias is None else bias[i]


def every_function(x, kind):
    total = tl.ops.gelu(x) + tl.ops.erf(x) + tl.ops.sigmoid(x) if kind == "f" else x
    for name in FUSED.keys() & FUNCTIONS.keys():
        if kind in FUNCTIONS[name].kinds:
            total = total + getattr(np, name)(*[x, x.T][: FUNCTIONS[name].arity]).astype(x.dtype)
    return np.where(x > 0, total, x)


def everything(x, ids, factor):
    rows = tl.ops.layer_norm(tl.ops.softmax(x @ x)[ids]), x.sum(0), x.argmax(1), (x > 0).all()
    moved = np.concatenate([x, x.T]), np.zeros_like(x), scale(x, factor, ids.size, True)
    return (
        rows,
        moved,
        positives(x[0]),
        [every_function(x.astype(d), np.dtype(d).kind) for d in ("f4", "f8", "i1", "u8")],
    )


def compile_all(capability):
    # The simulated driver only takes the constants here, and describes a real device.
    simulator = SimulatedDriver()
    offline = driver.Driver(simulator.addresses)
    driver._driver = lambda: offline
    images.Function.compile = images.Function.link = lambda *_: Loaded(0)
    report = tl.jit(everything, device="cuda").explain(
        np.ones((2, 2), "f4"), np.ones(2, int), np.float32(1)
    )
    launches = [step for step in report._schedule.listed_steps() if isinstance(step, Launch)]
    tables = {
        step.function.image.content: (
            step.function.image,
            [w.source.size if isinstance(w, ByValue) else 8 for w in step.arguments],
        )
        for step in launches
    }
    results = []
    for image, table in [*tables.values(), (ranges._IMAGE, [8] * 6)]:
        ptx = image.ptx(capability)
        entry = re.search(r"\.entry[^(]*\((.*?)\)", ptx, re.DOTALL)[1]
        linker = Linker(
            ObjectCode.from_ptx(ptx.encode()),
            options=LinkerOptions(arch="sm_{}{}".format(*capability)),
        )
        results.append(
            {
                "name": image.name,
                "parameter_bytes": [
                    int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)
                ],
                "table_bytes": table,
                "cubin": bytes(linker.link("cubin").code[1:4]).decode(),
                "wide": all(
                    re.search(rf"{move}\.global\.(v4\.[ub]32|v2\.[ub]64)", ptx)
                    for move in ("ld", "st")
                ),
            }
        )
    print(json.dumps(results))
