"""A new process as far as its first result, with the package installed from a wheel."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

from support import clients, models, run_python
from support.architectures import ARCHITECTURES, EXPORTERS
from support.untuned import UNTUNED
from support.workloads import SEQUENCES, SERVED, VISION, after_a_prompt

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
RELEASE = "6fc43a8"
MODELS = {
    "minilm": (models.minilm, SEQUENCES["minilm-1x16"].feeds),
    "recogniser": (VISION["recogniser"].path, VISION["recogniser"].feeds),
    "resnet50": (VISION["resnet50"].path, VISION["resnet50"].feeds),
    "piper": (clients.piper_voice, clients.piper_feeds),
    "smollm2": (lambda: models.exported("smollm2"), models.smollm2_feeds),
}
START = """
    import numpy as np
    import {module} as ort
    feeds = dict(np.load("feeds.npz"))
    result = ort.InferenceSession({path!r}).run(None, feeds)[0]
    np.save("{module}.npy", result)
"""
OURS, THEIRS = "thunkline.ort", "onnxruntime"


def install(folder):
    """Builds a wheel from the folder's `tree`, and returns where it has been installed."""
    for command in (
        "build --wheel --outdir . tree",
        "pip install --no-deps --no-index --find-links . --target site thunkline",
    ):
        subprocess.run([sys.executable, "-m", *command.split()], cwd=folder, check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "tree", ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    return install(folder)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "tree"], check=True)
    subprocess.run(["git", "checkout", "--quiet", RELEASE], cwd=folder / "tree", check=True)
    return install(folder)


@pytest.fixture
def start(installed, tmp_path):
    """Runs a script, with the cache that the last one left or with an empty one."""
    caches = []

    def start(script, warm=True):
        if not (warm and caches):
            caches.append(tmp_path / f"cache{len(caches)}")
        return run_python(
            script, cwd=tmp_path, PYTHONPATH=installed, THUNKLINE_CACHE_DIR=caches[-1]
        )

    yield start
    shutil.rmtree(tmp_path)


def scripts(name, folder):
    makers = MODELS.get(name) or (SERVED[name].path, SERVED[name].feeds)
    path, feeds = (make() for make in makers)
    np.savez(folder / "feeds.npz", **feeds)
    return [START.format(module=module, path=str(path)) for module in (OURS, THEIRS)]


def assert_results_agree(folder, name=""):
    """Piper amplifies rounding: ONNX Runtime's levels of optimisation differ by 1e-4 on it."""
    ours, theirs = (np.load(folder / f"{module}.npy") for module in (OURS, THEIRS))
    models.assert_agrees({"first": ours}, [theirs], 1e-3 if name == "piper" else 1e-4)


def test_a_first_function(gate, start):
    """A cold start of `x * 2 + 1`, beside `numba.njit`."""
    script = """
        import numpy as np
        from {} import {} as jit
        assert jit(lambda x: x * 2 + 1)(np.ones(1000))[0] == 3
    """
    ours, peer = script.format("thunkline", "jit"), script.format("numba", "njit")
    gate.compare(
        lambda: start(ours, warm=False), lambda: start(peer), at_most=1.5, rounds=7, warm=False
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("cache", "at_most", "rounds"), [("warm", 1, 31), ("empty", 8, 3)], ids=["warm", "cold"]
)
def test_start_beside_onnx_runtime(gate, start, tmp_path, name, cache, at_most, rounds):
    """A start, beside ONNX Runtime."""
    ours, peer = scripts(name, tmp_path)
    start(ours), start(peer)
    assert_results_agree(tmp_path, name)
    contestants = lambda: start(ours, warm=cache == "warm"), lambda: start(peer)
    gate.compare(*contestants, at_most=at_most, rounds=rounds, warm=False)
    assert_results_agree(tmp_path, name)


COLD_LOAD = """
    import time
    import numpy as np
    import thunkline as tl
    feeds, start = dict(np.load("feeds.npz")), time.perf_counter()
    try:
        tl.load({path!r}).run(feeds)
        print(time.perf_counter() - start)
    except tl.ThunklineError:
        print("nan")
"""


def test_cold_load_beside_the_last_release(gate, installed, released, tmp_path):
    """A cold load and first call of the untuned models, beside release 6fc43a8: median."""

    def seconds(workload, site):
        np.savez(tmp_path / "feeds.npz", **workload.feeds())
        script = COLD_LOAD.format(path=str(workload.path()))
        with tempfile.TemporaryDirectory() as cache:
            return float(
                run_python(script, cwd=tmp_path, PYTHONPATH=site, THUNKLINE_CACHE_DIR=cache)
            )

    # Each architecture once, with the exporters in turn.
    names = map("-".join, zip(ARCHITECTURES, itertools.cycle(EXPORTERS)))
    times = [[seconds(UNTUNED[name], site) for site in (installed, released)] for name in names]
    now, before = np.median([pair for pair in times if not np.isnan(pair[1])], axis=0)
    gate.require(now / before, at_most=0.5, note=f"{now:.2f} s against {before:.2f} s")


@pytest.mark.parametrize("name", [*MODELS, *SERVED])
def test_private_memory_of_a_warm_start(require_less_memory, tmp_path, name):
    """Peak private memory of a warm start, beside ONNX Runtime."""
    require_less_memory(*scripts(name, tmp_path))


def test_private_memory_through_stateful(require_less_memory, tmp_path):
    """Peak private memory of SmolLM2 through `stateful()` at 2,048."""
    path = str(models.exported("smollm2"))
    np.savez(tmp_path / "feeds.npz", **after_a_prompt(1, 2048))
    ours = f"""
        import numpy as np
        import thunkline as tl
        feeds, decoder = dict(np.load("feeds.npz")), tl.load({path!r}).stateful()
        decoder.reset({{name: x for name, x in feeds.items() if "past" in name}})
        result = decoder.run({{port.name: feeds[port.name] for port in decoder.inputs}})["logits"]
        np.save("{OURS}.npy", result)
    """
    require_less_memory(ours, START.format(module=THEIRS, path=path))
    assert_results_agree(tmp_path)


@pytest.fixture
def require_less_memory(gate, benchmark, installed, start, tmp_path):
    """Compares the peaks of the memory that two scripts cannot share, sampled each millisecond."""
    settings = {"PYTHONPATH": str(installed), "THUNKLINE_CACHE_DIR": str(tmp_path / "cache0")}

    def peak(script):
        command, sizes = [sys.executable, "-c", textwrap.dedent(script)], []
        with subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes += map(int, re.findall(r"RssAnon:\s*(\d+)", status))
                time.sleep(0.001)
        assert process.returncode == 0
        return max(sizes) >> 10

    def require(ours, peer):
        start(ours)
        own, theirs = benchmark.pedantic(lambda: (peak(ours), peak(peer)))
        gate.require(own / theirs, at_most=1, note=f"{own} MiB against {theirs} MiB")

    return require


SERVE = """
import sys
import numpy as np
import thunkline as tl
tl.jit(lambda x: x + 1)(np.ones(1))
feeds = dict(np.load("feeds.npz"))
print(flush=True), input()
model = tl.load(sys.argv[1])
model.run(feeds)
footprint = model.memory(**feeds)
print(footprint.weights["cpu"], footprint["cpu"], flush=True), input()
"""


def proportional_bytes(process):
    """A page counts once among the processes that share it. Code is left out: it comes and goes."""
    maps = Path(f"/proc/{process.pid}/smaps").read_text()
    return sum(int(n) << 10 for n in re.findall(r" r[w-]-[ps] .*\n(?:.*\n)*?Pss: *(\d+)", maps))


@pytest.mark.parametrize("name", ["resnet50", "smollm2"])
def test_four_processes_serving(gate, benchmark, installed, start, tmp_path, name):
    """Memory that four serving processes gain, less arenas, over the weights."""
    start(scripts(name, tmp_path)[0])
    settings = {"PYTHONPATH": str(installed), "THUNKLINE_CACHE_DIR": str(tmp_path / "cache0")}
    command = [sys.executable, "-c", SERVE, MODELS[name][0]()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def next_step(servers):
        printed = [server.stdout.readline() for server in servers]
        total = sum(map(proportional_bytes, servers))
        for server in servers:
            server.stdin.write("\n")
        return total, printed[0]

    def serve():
        with contextlib.ExitStack() as stack:
            servers = [
                stack.enter_context(
                    subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings, **pipes)
                )
                for _ in range(4)
            ]
            (before, _), (after, printed) = next_step(servers), next_step(servers)
        weights, arena = map(int, printed.split())
        return (after - before - 4 * arena) / weights

    gate.require(benchmark.pedantic(serve), at_most=1.25)
