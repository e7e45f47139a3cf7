"""What `make gpu` runs: a check of the machine, then some stages, and one report of them all.

It is a script that imports nothing of the project, so it can say what the project lacks.
"""

import argparse
import configparser
import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: The root is the package, so this holds a link with its name, the cache, and installed wheels.
WORK = ROOT / ".link"
#: Each is held to the first bounds that `setup.cfg` gives it. Any release of a peer will do.
TOOLS = (
    *("numba-cuda", "ml_dtypes", "onnx", "packaging"),
    *("pytest", "pytest-benchmark", "pytest-timeout", "pytest-xdist"),
)
PEERS = "onnxruntime", "torch"
LIBRARIES = "nvvm", "nvrtc", "nvJitLink", "cublasLt"
#: The most telling first: the driver's contract, real code, whole calls, and then the rest.
FIRST = "driver", "compiled", "calls", "ranges", "kernels", "products", "uploads", "entry"
NEED_NO_GPU = "compiling", "headers"
TEST_SECONDS = 270
SANITIZED = "compiled", "ranges", "kernels"


def test_files(names=None):
    found = [path.stem.removeprefix("test_") for path in ROOT.glob("tests/engine/cuda/test_*.py")]
    names = names or dict.fromkeys([*FIRST, *sorted(set(found) - set(NEED_NO_GPU))])
    return [f"tests/engine/cuda/test_{name}.py" for name in names]


def commands():
    pytest = sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short"
    tests = *pytest, "--confcutdir=tests", "-p", "no:benchmark"
    sharing = "--numprocesses=auto", "--maxprocesses=16", "--maxschedchunk=1"
    sanitizer = "compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only"
    return {
        "tests": [*tests, *sharing, f"--session-timeout={TEST_SECONDS}", *test_files()],
        "gates": [*pytest, "--confcutdir=bench", "--benchmark-columns=median", "bench/test_gpu.py"],
        "sanitizer": [*sanitizer, *tests, "-m", "not slow", *test_files(SANITIZED)],
    }


def requirements():
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lists = settings["options"]["install_requires"], *settings["options.extras_require"].values()
    own, *extras = (text.split("\n") for text in lists)
    bounds = {re.match(r"[\w-]*", line)[0]: line for extra in extras[::-1] for line in extra}
    return [*filter(None, own), *(bounds.get(name, name) for name in TOOLS), *PEERS]


def lacking_packages():
    """By the requirement that the machine does not meet, what it has instead."""
    lacking = {}
    for line in requirements():
        name, bounds = re.fullmatch(r"([\w-]+)(?:\[\w+\])?(.*)", line).groups()
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            lacking[name + bounds] = "not installed"
        else:
            if not _meets(version, bounds):
                lacking[name + bounds] = f"{version} is installed"
    return lacking


def _meets(version, bounds):
    try:
        from packaging.specifiers import SpecifierSet
    except ImportError:
        return True
    return SpecifierSet(bounds).contains(version, prereleases=True)


def problems(stages):
    """All that is missing, each with its remedy."""
    packages = lacking_packages()
    found = [f"{line}: {instead}" for line, instead in packages.items()]
    if not importlib.metadata.packages_distributions().get("cupy"):
        found.append("CuPy: not installed")
    if packages:
        given = " ".join(f"'{line}'" for line in packages)
        found.append(f"  Install those, or elsewhere `pip download -d DIR {given}` for WHEELS=DIR")
    try:
        if status := ctypes.CDLL("libcuda.so.1").cuInit(0):
            found.append(f"a GPU: cuInit gives {status}")
    except OSError as error:
        found.append(f"NVIDIA's driver: {error}")
    found += (f"lib{name}: not found; set CUDA_HOME" for name in LIBRARIES if not _loads(name))
    if "sanitizer" in stages and not shutil.which("compute-sanitizer"):
        found.append("compute-sanitizer: not on the PATH")
    return found


def _loads(library):
    try:
        from cuda import pathfinder

        return pathfinder.load_nvidia_dynamic_lib(library)
    except (ImportError, RuntimeError):
        return False


def prepare(wheels):
    """Sets the environment, for this process too."""
    WORK.mkdir(exist_ok=True)
    if not (WORK / "thunkline").exists():
        (WORK / "thunkline").symlink_to("..")
    if wheels:
        options = "--quiet", "--no-index", "--no-deps", "--upgrade", f"--target={WORK / 'site'}"
        given = Path(wheels).glob("*.whl")
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *given], check=True)
    sys.path[:1] = folders = [str(WORK), str(WORK / "site")]
    paths = *folders, *filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(NUMBA_ENABLE_CUDASIM="0", PYTHONPATH=os.pathsep.join(paths))
    os.environ.setdefault("THUNKLINE_CACHE_DIR", str(WORK / "cache"))
    if compiler := shutil.which("nvcc"):
        os.environ.setdefault("CUDA_HOME", str(Path(compiler).resolve().parents[1]))


def describe_machine():
    names = "numpy", "numba", "numba-cuda", "torch"
    lines = [f"Python {sys.version.split()[0]}, {os.cpu_count()} cores"]
    lines += (f"{name} {importlib.metadata.version(name)}" for name in names)
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
        lines.append(subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout)
    return "\n".join(lines)


def run(stages, report, flags=()):
    """Each line goes to the report at once, so a run that is cut short leaves one too."""

    def say(text):
        print(text, flush=True)
        print(text, file=report, flush=True)

    if missing := problems(stages):
        say("\n".join(["== This machine lacks", *missing]))
        return 1
    say(f"== Machine\n{describe_machine()}")
    outcomes = {}
    for stage in stages:
        say(f"== {stage}")
        start, output = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*commands()[stage], *flags], cwd=ROOT, text=True, **output) as child:
            for line in child.stdout:
                say(line.rstrip())
        outcomes[stage] = child.returncode, time.monotonic() - start
    say("== Summary")
    for stage, (status, seconds) in outcomes.items():
        say(f"{stage}: {'FAILED' if status else 'passed'} in {seconds:.0f} s")
    return int(any(status for status, _ in outcomes.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=commands())
    parser.add_argument("--report", type=argparse.FileType("w"), required=True)
    parser.add_argument("--wheels", help="a folder of wheels to install beside the project")
    options, flags = parser.parse_known_args()
    prepare(options.wheels)
    return run(options.stages, options.report, flags)


if __name__ == "__main__":
    sys.exit(main())
