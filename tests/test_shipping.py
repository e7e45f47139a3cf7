"""The package as it ships: built, installed elsewhere, and run beside a user's own modules."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import floats, run_python
from support.graphs import make_model, node
from thunkline.engine.native import prebuilding, prebuilt

ROOT = Path(__file__).parents[1]
FOLDERS = "base", "engine", "graph", "jit_kernels", "ort"

RUN = """
import sys
sys.path[1:1] = sys.argv[1:]
import numpy as np, thunkline as tl, engine, graph
assert tl.__file__.startswith(sys.argv[1])
print(tl.jit(lambda x: x + 1)(np.ones(1)), engine.MINE and graph.MINE)
try:
    print(tl.load("m.onnx")([-2.0]))
except tl.ThunklineError as error:
    print(error)
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(*command, cwd):
    """With the user's cache, where installing this tree has left the kernels for this CPU."""
    environment = {name: x for name, x in os.environ.items() if name != "THUNKLINE_CACHE_DIR"}
    call(sys.executable, "-m", *command, cwd=cwd, env=environment)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with a repository of the tree, and in dist/ an sdist and the wheel made of that."""
    folder = tmp_path_factory.mktemp("built")
    shutil.copytree(
        ROOT, folder / "tree", ignore=shutil.ignore_patterns(".*", "*.egg-info", "prebuilt")
    )
    git = "git", "-C", folder / "tree", "-c", "user.name=test", "-c", "user.email=test@localhost"
    for words in "init", "add .", "commit -m tree":
        call(*git, *words.split())
    build("build", "--outdir", folder / "dist", folder / "tree", cwd=folder)
    return folder


@pytest.fixture
def project(tmp_path):
    for name in "engine", "graph":
        (tmp_path / f"{name}.py").write_text("MINE = True")
    model = make_model([node("Abs", "x", "y")], {"x": floats(1)}, "y")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    return tmp_path


def install(source, project):
    target = project / "installed"
    build("pip", "install", "--no-deps", "--target", target, source, cwd=project)
    return target


def test_the_wheel_holds_the_source_and_its_types_and_nothing_else(built):
    with zipfile.ZipFile(next(built.glob("dist/*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = [
        *set(ROOT.glob("*.py")) - {ROOT / "setup.py"},
        *(path for name in FOLDERS for path in (ROOT / name).rglob("*.py")),
    ]
    expected = {f"thunkline/{path.relative_to(ROOT).as_posix()}" for path in sources}
    kernels = {name for name in shipped if name.startswith("thunkline/jit_kernels/prebuilt/")}
    assert shipped - kernels == expected | {"thunkline/py.typed"}
    assert len(kernels) == len(prebuilt.levels()) * len(list(prebuilding.common_routines()))


def test_numba_compiles_no_common_kernel_unless_the_wheel_does_not_fit(built, project):
    target = install(next(built.glob("dist/*.whl")), project)
    script = """
        import numpy as np, thunkline as tl
        from thunkline.engine.native import routines
        compile, names = routines.Routine.compile, []
        routines.Routine.compile = lambda r: (r.define and names.append(r.name)) or compile(r)
        x = np.arange(900.0).reshape(30, 30)
        assert (tl.jit(lambda x: x @ x * 2 + 1)(x) == x @ x * 2 + 1).all()
        print(names)
    """
    settings = {"PYTHONPATH": target, "THUNKLINE_CACHE_DIR": project / "cache"}
    assert (run_python(script, **settings) == "[]") == bool(prebuilt.host_level())
    with open(target / "thunkline/base/abi.py", "a") as source:
        source.write("# Changed\n")
    assert run_python(script, **settings) != "[]"


@pytest.mark.slow
def test_a_wheel_an_sdist_and_a_git_url_each_run_a_model(built, project):
    for source in (*built.glob("dist/*"), f"git+{(built / 'tree').as_uri()}"):
        target = install(source, project)
        assert call(sys.executable, "-c", RUN, target, cwd=project).split("\n")[:2] == [
            "[2.] True",
            "[2.]",
        ]
        environment = os.environ | {"PYTHONPATH": str(target)}
        assert "y: float32[1]" in call(
            target / "bin/thunkline", "run", "m.onnx", cwd=project, env=environment
        )
        shutil.rmtree(target)


@pytest.mark.posix
def test_the_bare_install_runs_a_function_and_names_the_missing_extra(built, project):
    target = install(next(built.glob("dist/*.whl")), project)
    [own] = importlib.metadata.distributions(path=[str(target)])
    for name in (re.match(r"[\w-]+", line)[0] for line in own.requires if "extra" not in line):
        needed = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in needed.files} - {".."}:
            (target / top).symlink_to(needed.locate_file(top))
    # With -S the process sees just the standard library and what is linked above.
    printed = call(sys.executable, "-S", "-c", RUN, target, cwd=project).splitlines()
    assert printed == ["[2.] True", "loading a model needs the onnx extra: thunkline[onnx]"]
