"""Functions and methods of public repositories, unchanged, with and without `tl.jit`.

`python -m support.public_programs FOLDER NAME` measures one, where FOLDER holds the checkouts.
"""

import copy
import functools
import importlib
import json
import random
import statistics
import sys
import time
import types
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

import thunkline as tl

REPOSITORIES = (
    *("pmocz/nbody-python", "pmocz/navier-stokes-spectral-python", "pmocz/pic-python"),
    *("rlabbe/filterpy", "eriklindernoren/ML-From-Scratch", "jaymody/picoGPT"),
)
#: They plot, show progress, or serve only programs that are not measured.
BLANKED = [
    "cvxopt",
    "gym",
    "matplotlib",
    "mpl_toolkits",
    "pandas",
    "progressbar",
    "sklearn",
    "terminaltables",
    "tqdm",
]
ROUNDS, LEAST_SECONDS = 7, 0.01
#: By name, what makes a function and its arguments.
PROGRAMS = {}


class Blank(types.ModuleType):
    """Stands for a library. A call of it does nothing, but hands back a range that it gets."""

    __path__, __array__ = (), None

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        return args[0] if args and type(args[0]) is range else self

    def __getitem__(self, index):
        return self

    def __setitem__(self, index, value):
        pass

    def __deepcopy__(self, memo):
        return self


class BlankFinder:
    def find_spec(self, name, *rest):
        return importlib.machinery.ModuleSpec(name, self) if name.split(".")[0] in BLANKED else None

    def create_module(self, spec):
        return Blank(spec.name)

    def exec_module(self, module):
        pass


def use_checkouts(folder):
    sys.meta_path.insert(0, BlankFinder())
    sys.path[:0] = [str(Path(folder, name.partition("/")[2])) for name in REPOSITORIES]


def found(path):
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def program(*paths):
    """Registers functions, each as "module:name", for the one that makes their arguments."""

    def register(arguments):
        for path in paths:
            module, _, name = path.partition(":")
            title = f"{module.split('.')[0]}.{name}"
            PROGRAMS[title] = lambda path=path, name=name: (found(path), arguments(name))
        return arguments

    return register


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


@program("nbody:getAcc", "nbody:getEnergy", "nbody:main")
def _bodies(name):
    mass, positions = np.full((100, 1), 0.2), normal(100, 3)
    given = {"getAcc": (positions, mass, 1.0, 0.1), "getEnergy": (positions, -positions, mass, 1.0)}
    return given.get(name, ())


@program(
    *(f"navier-stokes-spectral:{x}" for x in ("poisson_solve", "diffusion_solve", "grad", "curl"))
)
def _fields(name):
    kx, ky = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(400, 1 / 400)] * 2)
    v, squares = normal(400, 400), kx**2 + ky**2
    return {
        "poisson_solve": (v, 1 / np.maximum(squares, 1)),
        "diffusion_solve": (v, 0.001, 0.001, squares),
        "grad": (v, kx, ky),
        "curl": (v, normal(400, 400, seed=1), kx, ky),
    }[name]


@program("pic:getAcc", "pic:main")
def _plasma(name):
    def stencil(*weights):
        return scipy.sparse.csr_matrix(scipy.sparse.diags(weights, (-1, 0, 1), (400, 400)))

    positions = np.random.default_rng(0).uniform(0, 50, (40_000, 1))
    matrices = stencil(-4.0, 0.0, 4.0), stencil(64.0, -128.0, 64.0)
    return () if name == "main" else (positions, 400, 50, 1, *matrices)


def kalman_filter():
    """It tracks a position and a velocity in a plane."""
    made = found("filterpy.kalman:KalmanFilter")(4, 2)
    made.F, made.H = np.eye(4) + np.eye(4, k=2), np.eye(2, 4)
    return made


@program(
    *(
        f"filterpy.kalman:KalmanFilter.{x}"
        for x in ("predict", "update", "batch_filter", "rts_smoother")
    )
)
def _kalman(name):
    own, rows = kalman_filter(), normal(10_000, 2, 1)
    if name.endswith("rts_smoother"):
        return own, *own.batch_filter(rows[:2000])[:2]
    return own, *{"predict": (), "update": (rows[0],), "batch_filter": (rows,)}[name.split(".")[1]]


@program("filterpy.kalman:batch_filter")
def _kalman_function(name):
    own = kalman_filter()
    return np.zeros(4), own.P, normal(2000, 2), *([x] * 2000 for x in (own.F, own.Q, own.H, own.R))


@program(*(f"filterpy.kalman:UnscentedKalmanFilter.{x}" for x in ("predict", "batch_filter")))
def _unscented(name):
    step, points = (
        kalman_filter().F,
        found("filterpy.kalman:MerweScaledSigmaPoints")(4, 0.5, 2.0, 0),
    )
    kind = found("filterpy.kalman:UnscentedKalmanFilter")
    own = kind(4, 2, 1.0, hx=lambda x: x[:2], fx=lambda x, dt: step @ x, points=points)
    own.x = normal(4)
    return (own,) if name.endswith("predict") else (own, normal(300, 2))


@program("filterpy.gh:GHFilter.batch_filter")
def _tracking(name):
    return found("filterpy.gh:GHFilter")(0.0, 1.0, 1.0, 0.6, 0.1), normal(5000)


@program("filterpy.monte_carlo:systematic_resample", "filterpy.monte_carlo:residual_resample")
def _particles(name):
    return ((weights := abs(normal(5000))) / weights.sum(),)


def samples(rows=300, columns=8):
    """Three clusters, and the number of each row's."""
    labels = np.arange(rows) % 3
    return normal(rows, columns) + normal(3, columns)[labels], labels


_SUPERVISED = "mlfromscratch.supervised_learning"


@program(
    *(f"{_SUPERVISED}:{x}.fit" for x in ("LinearRegression", "LogisticRegression", "Adaboost"))
)
def _fitting(name):
    (rows, labels), kind = samples(), found(f"{_SUPERVISED}:{name.split('.')[0]}")
    options = {"n_iterations": 1000, "learning_rate": 1e-5} if "Linear" in name else {}
    return kind(**options), rows / 8, np.where(labels == 0, 1.0, -1.0 if "Ada" in name else 0.0)


@program(f"{_SUPERVISED}.multilayer_perceptron:MultilayerPerceptron.fit")
def _perceptron(name):
    rows, labels = samples()
    kind = found(f"{_SUPERVISED}.multilayer_perceptron:MultilayerPerceptron")
    return kind(16, 300, 0.001), rows / 8, np.eye(3)[labels]


@program(f"{_SUPERVISED}:KNN.predict", f"{_SUPERVISED}:NaiveBayes.predict")
def _classifying(name):
    (rows, labels), own = samples(), found(f"{_SUPERVISED}:{name.split('.')[0]}")()
    if "KNN" in name:
        return own, normal(50, 8), rows, labels
    own.fit(rows, labels)
    return own, rows


@program(
    *(
        f"mlfromscratch.unsupervised_learning:{x}.predict"
        for x in ("KMeans", "DBSCAN", "GaussianMixtureModel")
    )
)
def _clustering(name):
    options = {"DBSCAN": {"eps": 3}, "KMeans": {"k": 3}}.get(kind := name.split(".")[0])
    own = found(f"mlfromscratch.unsupervised_learning:{kind}")(
        **options or {"k": 3, "max_iterations": 5}
    )
    return own, samples(150)[0]


@program("mlfromscratch.deep_learning.optimizers:Adam.update")
def _optimising(name):
    return (
        found("mlfromscratch.deep_learning.optimizers:Adam")(),
        normal(64, 64),
        normal(64, 64, seed=1),
    )


@program(*(f"gpt2:{x}" for x in ("gelu", "layer_norm", "mha", "gpt2", "generate")))
def _language(name, width=256, heads=4, layers=4):
    def weights(*shape):
        return np.float32(normal(*shape) * 0.05)

    def linear(rows, columns):
        return {"w": weights(rows, columns), "b": weights(columns)}

    def norm():
        return {"g": weights(width) + 1, "b": weights(width)}

    def block():
        attention = {"c_attn": linear(width, 3 * width), "c_proj": linear(width, width)}
        mlp = {"c_fc": linear(width, 4 * width), "c_proj": linear(4 * width, width)}
        return {"attn": attention, "mlp": mlp, "ln_1": norm(), "ln_2": norm()}

    model = {"wte": weights(2000, width), "wpe": weights(128, width)}
    model |= {"blocks": [block() for _ in range(layers)], "ln_f": norm()}
    x, tokens = weights(32, width) * 20, list(range(5, 37))
    return {
        "gelu": (x,),
        "layer_norm": (x, *norm().values()),
        "mha": (x, *block()["attn"].values(), heads),
        "gpt2": (tokens, *model.values(), heads),
        "generate": (tokens, model, heads, 8),
    }[name]


def difference(ours, theirs, where="result"):
    """Where two values differ by more than rounding, if they do."""
    if type(ours) is not type(theirs):
        return f"{where} is a {type(ours).__name__}, not a {type(theirs).__name__}"
    if callable(theirs) or scipy.sparse.issparse(theirs):
        return None
    if hasattr(theirs, "__dict__") or isinstance(theirs, dict):
        ours, theirs = (list(getattr(x, "__dict__", x).items()) for x in (ours, theirs))
    if isinstance(theirs, list | tuple):
        pairs = enumerate(zip(ours, theirs, strict=False))
        found = (difference(a, b, f"{where}[{i}]") for i, (a, b) in pairs)
        return next(filter(None, found), None) if len(ours) == len(theirs) else f"{where}'s length"
    a, b = np.asarray(ours), np.asarray(theirs)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"{where} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
    if b.dtype.kind not in "fc":
        return None if np.array_equal(a, b) else where
    tolerance = 1e-4 if b.dtype == np.float32 else 1e-6
    return None if np.allclose(a, b, tolerance, tolerance * abs(b).max(initial=0), True) else where


def timed(function, arguments, calls=1):
    """All that the calls leave behind, and the seconds of each."""
    given = copy.deepcopy(arguments)
    np.random.seed(1), random.seed(1)
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*given)
    seconds = (time.perf_counter() - start) / calls
    return (result, given, np.random.random(), random.random()), seconds


def measure(function, arguments):
    ours = tl.jit(function, threads=1)
    with threadpool_limits(1):
        (expected, seconds), (actual, first) = (timed(f, arguments) for f in (function, ours))
        calls = max(int(LEAST_SECONDS / timed(function, arguments)[1]), 1)
        problem = difference(actual, expected) or difference(
            *(timed(f, arguments, min(calls, 3))[0] for f in (ours, function))
        )
        rounds = [[timed(f, arguments, calls)[1] for f in (ours, function)] for _ in range(ROUNDS)]
    ratio, seconds = (
        statistics.median(x) for x in zip(*((a / b, b) for a, b in rounds), strict=True)
    )
    if function.__name__ == "batch_filter" and type(arguments[-1]) is np.ndarray:
        timed(ours, (*arguments[:-1], arguments[-1][:-1]))
    found = {"problem": problem, "first": first, "ratio": ratio, "python": seconds}
    return found | {"variants": len(ours._plans.loaded)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    use_checkouts(sys.argv[1])
    print(json.dumps(measure(*PROGRAMS[sys.argv[2]]())))
