"""A new process as far as its first result, with the package installed from a wheel."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import clients, models, run_python
from support.workloads import SEQUENCES, SERVED, VISION, after_a_prompt

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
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
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    np.save("{module}.npy", result)
"""
OURS, THEIRS = "thunkline.ort", "onnxruntime"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "tree", ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    for command in (
        "build --wheel --outdir . tree",
        "pip install --no-deps --no-index --find-links . --target site thunkline",
    ):
        subprocess.run([sys.executable, "-m", *command.split()], cwd=folder, check=True)
    return folder / "site"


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


def assert_results_agree(folder):
    ours, theirs = (np.load(folder / f"{module}.npy") for module in (OURS, THEIRS))
    models.assert_agrees({"first": ours}, [theirs])


def test_a_first_function(gate, start):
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
@pytest.mark.parametrize(("cache", "at_most", "rounds"), [("warm", 1, 31), ("empty", 8, 3)])
def test_start_beside_onnx_runtime(gate, start, tmp_path, name, cache, at_most, rounds):
    ours, peer = scripts(name, tmp_path)
    start(ours), start(peer)
    assert_results_agree(tmp_path)
    contestants = lambda: start(ours, warm=cache == "warm"), lambda: start(peer)
    gate.compare(*contestants, at_most=at_most, rounds=rounds, warm=False)
    assert_results_agree(tmp_path)


@pytest.mark.parametrize("name", [*MODELS, *SERVED])
def test_peak_memory_of_a_warm_start(gate, benchmark, start, tmp_path, name):
    require_less_memory(gate, benchmark, start, *scripts(name, tmp_path))


def test_peak_memory_through_stateful(gate, benchmark, start, tmp_path):
    path = str(models.exported("smollm2"))
    np.savez(tmp_path / "feeds.npz", **after_a_prompt(1, 2048))
    ours = f"""
        import numpy as np
        import thunkline as tl
        feeds, decoder = dict(np.load("feeds.npz")), tl.load({path!r}).stateful()
        decoder.reset({{name: x for name, x in feeds.items() if "past" in name}})
        result = decoder.run({{port.name: feeds[port.name] for port in decoder.inputs}})["logits"]
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
        np.save("{OURS}.npy", result)
    """
    require_less_memory(gate, benchmark, start, ours, START.format(module=THEIRS, path=path))
    assert_results_agree(tmp_path)


def require_less_memory(gate, benchmark, start, ours, peer):
    start(ours)
    own, theirs = benchmark.pedantic(lambda: [int(start(script)) >> 10 for script in (ours, peer)])
    gate.require(own / theirs, at_most=1, note=f"{own} MiB against {theirs} MiB")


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

    note = "of the weights: all that they gain but their arenas"
    gate.require(benchmark.pedantic(serve), at_most=1.25, note=note)
