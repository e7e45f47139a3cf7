"""Compiles the kernels of a graph for a GPU that is not there. Not for a simulator process."""

import json
import re

import ml_dtypes
import numpy as np
from cuda.core import _program
from numba import cuda

import thunkline as tl
from support import softmax
from support.devices import to_device
from support.graphs import make_model, node
from support.ptx.driver import resources
from thunkline.engine.cuda import driver, images, products, ranges
from thunkline.engine.native.loader import Loaded
from thunkline.engine.simulator.driver import SimulatedDriver
from thunkline.engine.tasks.commands import ByValue, Launch
from thunkline.graph.numpy_api.ufuncs import FUSED
from thunkline.graph.ops import FUNCTIONS
from thunkline.jit_kernels.cuda.toolchain import PtxProgram

CAPABILITIES = (8, 0), (9, 0)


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


@tl.kernel(outputs=tl.like, launch=lambda x: (1, 1024))
@cuda.jit(max_registers=24)
def halves(x, out):
    i = cuda.grid(1)
    out[i] = cuda.fp16.hsin(x[i] * x[i] + x[i]) / x[0]


def every_function(x, kind):
    total = tl.ops.gelu(x) + tl.ops.erf(x) + tl.ops.sigmoid(x) if kind == "f" else x
    for name in sorted(FUSED.keys() & FUNCTIONS.keys()):
        if kind in FUNCTIONS[name].kinds:
            total = total + getattr(np, name)(*[x, x.T][: FUNCTIONS[name].arity]).astype(x.dtype)
    return np.where(x > 0, total, x)


def scattered(x, ids):
    assigned, added, small = x.copy(), x.copy(), x.astype("i1")
    assigned[ids] = x
    np.add.at(added, ids, x)
    np.maximum.at(added, ids, x)
    np.add.at(small, ids, 1)
    return assigned, added, small


def built_in(x, ids):
    double, half = (x @ x).astype("f8"), (x.T @ x).astype("f2")
    return (
        (x * 3 + x[0], half.T * half.T[0, 0], x.sum(), x.sum(0), x.argmax(1), (x > 0).all()),
        (tl.ops.layer_norm(x[ids]), softmax(double), np.cumsum(x, 1), scattered(x, ids)),
        (np.tanh(half @ half), softmax(x @ x) @ x, softmax(double @ double) @ double),
        (np.concatenate([x, x.T]), np.zeros_like(x), np.arange(len(x))),
    )


def functions(x, ids):
    return [every_function(x.astype(d), np.dtype(d).kind) for d in ("f4", "f8", "i1", "u8")]


def users(x, ids):
    return scale(x, x[0, 0], ids.size, True), positives(x[0]), halves(x[0].astype("f2"))


def reports_of(group):
    x, ids = to_device(np.ones((64, 64), "f4")), to_device(np.ones(64, int))
    yield tl.jit(globals()[group]).explain(x, ids)
    if group == "users":
        brain = np.ones(9, ml_dtypes.bfloat16)
        model = make_model([node("Sigmoid", "x", "y")], {"x": brain}, "y")
        yield tl.load(model, device="cuda").explain(brain)


def describe(image, table, threads):
    program = image.program(CAPABILITIES[0])
    ptx = "".join(program.parts)
    entry = re.search(r"\.entry[^(]*\((.*?)\)", ptx, re.DOTALL)[1]
    return {
        "name": image.name,
        "parameter_bytes": [int(n) // 8 for n in re.findall(r"\.param \.[a-z](\d+)", entry)],
        "table_bytes": table,
        "threads": threads,
        "uses": [resources(program, capability) for capability in CAPABILITIES],
        "wide": [m for m in ("ld", "st") if re.search(rf"{m}(\.global)?\.v(4\..32|2\..64)", ptx)],
    }


def compile_all(group):
    # The simulated driver only takes the constants here, and describes a real device.
    simulator = SimulatedDriver()
    offline = driver.CudaDriver(simulator.addresses)
    driver._driver, products.blas_on = lambda: offline, lambda gpu: None
    images.GpuKernel.limits = lambda function: (1024, 48 << 10)
    images.GpuKernel.compile = images.GpuKernel.link = lambda *_: Loaded(0)
    # NVRTC, which compiles what float16 arithmetic calls, asks only whether to warn.
    _program.driver_version = lambda: (13, 0, 0)
    steps = [step for report in reports_of(group) for step in report._schedule.listed_steps()]
    kernels = {"ranges": (ranges.RANGES_IMAGE, [8] * 6, 256)} if group == "built_in" else {}
    for step in steps:
        if isinstance(step, Launch):
            function, words = images.arguments_of(step)
            is_user = isinstance(function.image, images.UserImage)
            table = [w.source.size if is_user and isinstance(w, ByValue) else 8 for w in words]
            kernels[function.image.content] = function.image, table, step.block[0]
    print(json.dumps([describe(*kernel) for kernel in kernels.values()]))


def link_without_a_function():
    PtxProgram(
        [
            """.version 8.0 .target sm_80 .address_size 64
            .extern .func absent();
            .visible .entry kernel() { call absent; ret; }"""
        ]
    ).cubin(CAPABILITIES[0])
