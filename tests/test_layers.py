"""The folders import one another in one direction, and each says what it may import."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
#: The modules that any folder may import.
BASE = "errors", "base", "descriptors", "pickles"
#: Lowest first. Each is a folder, without its subfolders, or a module.
ORDER = [
    *BASE,
    "graph",
    "graph/ops",
    "graph/builders",
    "graph/passes/fusion",
    "graph/passes/quantized",
    "graph/passes",
    "graph/onnx_import/format",
    "graph/onnx_import/values",
    "graph/onnx_import/operators",
    "graph/onnx_import/images",
    "graph/onnx_import/contrib",
    "graph/onnx_import/ml",
    "graph/onnx_import/text",
    "graph/onnx_import",
    "graph/tracing",
    "graph/calls",
    "graph/numpy_api",
    "graph/lists",
    "graph/libraries",
    "graph/syntax",
    "graph/conversion",
    "graph/autodiff",
    "jit_kernels",
    "jit_kernels/layouts",
    "jit_kernels/compiler",
    "jit_kernels/planner",
    "jit_kernels/runtime",
    "jit_kernels/cpu",
    "jit_kernels/cpu/attention",
    "jit_kernels/cpu/linalg",
    "jit_kernels/cpu/quantized",
    "jit_kernels/cuda",
    "engine",
    "engine/native",
    "engine/store",
    "engine/devices",
    "engine/plan",
    "engine/runtime",
    "engine/variants",
    "engine/tasks",
    "engine/loop_ir",
    "engine/codegen",
    "engine/targets",
    "engine/lowering",
    "engine/schedule",
    "engine/assembly",
    "engine/reports",
    "engine/compiler",
    "engine/api",
    "engine/models",
    "engine/pytorch",
    "engine/loading",
    "engine/jit",
    "engine/pickling",
    "engine/cli",
    "engine/cpu",
    "engine/simulator",
    "engine/cuda",
]
FOLDERS = [layer for layer in ORDER if (ROOT / layer).is_dir()]
SOURCES = [
    path
    for top in ("base", "graph", "jit_kernels", "engine")
    for path in (ROOT / top).rglob("*.py")
]
#: Every module of the package, relative to its root.
MODULES = {
    path.relative_to(ROOT) for path in (*SOURCES, *ROOT.glob("*.py"), *(ROOT / "ort").rglob("*.py"))
}
#: The classes whose names an outside interface has chosen, by module.
INTERFACES = {Path("onnx_backend.py"): {"Backend", "BackendRep"}}


def layer_of(path):
    """Of a module or a name in one, given as a path without a suffix."""
    return next((p.as_posix() for p in (path, *path.parents) if p.as_posix() in ORDER), "")


def imported_layers(source, path):
    """Also those that a function imports, or that only a type checker does."""
    for statement in ast.walk(ast.parse(source)):
        if isinstance(statement, ast.Import):
            assert not any(alias.name.startswith("thunkline") for alias in statement.names), path
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            assert not statement.module.startswith("thunkline"), path
        elif isinstance(statement, ast.ImportFrom):
            base = path.parents[statement.level - 1].joinpath(*(statement.module or "").split("."))
            yield from (layer_of(base / alias.name) for alias in statement.names)


def imports_of(layer):
    paths = (path.relative_to(ROOT) for path in (*SOURCES, *ROOT.glob("*.py")))
    own = (path for path in paths if layer_of(path.with_suffix("")) == layer)
    found = {other for path in own for other in imported_layers((ROOT / path).read_text(), path)}
    return found - {layer, ""}


def name_for(other, layer):
    """Seen from another of the three top folders, a layer goes by the name of its top folder."""
    parts = other.split("/")
    return parts[-1] if parts[0] == layer.split("/")[0] else parts[0]


def test_every_folder_has_its_position():
    assert {path.parent.relative_to(ROOT).as_posix() for path in SOURCES} == set(FOLDERS)


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_only_lower_ones(layer):
    assert imports_of(layer) <= set(ORDER[: ORDER.index(layer)])


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_says_what_it_may_import(folder):
    docstring = ast.get_docstring(ast.parse((ROOT / folder / "__init__.py").read_text()))
    allowed = re.findall(r"\w+", docstring.partition("May import:")[2])
    assert allowed
    assert {name_for(other, folder) for other in imports_of(folder)} <= {*allowed, *BASE}


def module_of(path):
    """The file that a module, a package or a name in either comes from."""
    for file in path.with_suffix(".py") if path.name else None, path / "__init__.py":
        if file in MODULES:
            return file
    return module_of(path.parent)


def imported_modules(path):
    for statement in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            base = path.parents[statement.level - 1].joinpath(*(statement.module or "").split("."))
            yield from (module_of(base / alias.name) for alias in statement.names)


def test_no_modules_import_one_another_in_a_circle():
    """Imports inside functions and for type checkers count. A failure names the circle."""
    imports = {path: set(imported_modules(path)) - {path} for path in MODULES}
    assert Path("engine/models/stateful.py") in imports[Path("engine/models/executable.py")]
    assert set(graphlib.TopologicalSorter(imports).static_order()) == MODULES


def test_no_two_classes_share_a_name():
    places = collections.defaultdict(list)
    for path in MODULES:
        for node in ast.parse((ROOT / path).read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name not in INTERFACES.get(path, ()):
                places[node.name].append(path.as_posix())
    assert "Executable" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_devices_are_plug_ins_and_kernels_know_no_graph():
    assert not any(imports_of(layer) & {"engine/cpu", "engine/cuda"} for layer in ORDER)
    kernels = [layer for layer in ORDER if layer.startswith("jit_kernels")]
    assert not any(other.startswith("graph") for layer in kernels for other in imports_of(layer))


def test_the_runtime_imports_neither_the_graph_nor_the_compiler():
    runtime = ORDER[ORDER.index("engine") : ORDER.index("engine/runtime") + 1]
    assert {"engine/native", "engine/store", "engine/plan"} < set(runtime)
    for layer in runtime:
        assert imports_of(layer) <= {*BASE, *runtime, "jit_kernels", "jit_kernels/layouts"}


def test_an_import_inside_a_function_counts():
    source = "def f():\n    from ..cuda.driver import driver\n    from .. import compiler"
    found = imported_layers(source, Path("engine/plan/plan.py"))
    assert list(found) == ["engine/cuda", "engine/compiler"]
