"""The code that Arm gets, compiled and read on any CPU. Each target takes a process."""

import re
from pathlib import Path

import pytest

from support import cross, run_python

TESTS = Path(__file__).parents[1]
LINUX, MACOS = cross.LINUX_ON_ARM, cross.MACOS_ON_ARM


def assemblies(triple, cpu, routines):
    """By name. `routines` is the source of a list."""
    script = f"""
        from support.cross import *
        retarget({triple!r}, {cpu!r})
        for routine in {routines}:
            print(routine.name, assembly_of(routine), sep="\\0", end="\\0")
    """
    parts = run_python(script, cwd=TESTS, timeout=380).split("\0")
    return dict(zip(parts[:-1:2], parts[1::2], strict=True))


@pytest.mark.parametrize(
    ("triple", "cpu", "dot"),
    [
        (LINUX, "neoverse-n1", "sdot"),
        (LINUX, "neoverse-v2", "usdot"),
        (MACOS, "apple-m1", "sdot"),
    ],
)
@pytest.mark.slow
def test_the_register_tiles_spill_no_vector_and_bytes_use_dot_products(triple, cpu, dot):
    routines = """[
            built_in("cpu.matmul", "matmul", "float32", "any"),
            built_in("cpu.attention.many_queries", "attention", "float32", "float32"),
            built_in("cpu.sliding", "slide", "float32", "multiply_add", 1, 5, 2, 1),
            *(built_in("cpu.panel_sums", "panel_sums", "float32", n) for n in (3, 4)),
            *(narrow_product(*format_, 4) for format_ in NARROW_FORMATS),
        ]"""
    for name, assembly in assemblies(triple, cpu, routines).items():
        blocks = cross.multiplying_blocks(assembly)
        assert {cross.vector_spills(block) for block in blocks} == {0}, name
        assert bool(re.search(rf"\t{dot}\b", assembly)) == ("int8" in name and "depth" not in name)


def test_the_pool_orders_its_atomics():
    """x86 orders plain loads and stores, so no run there would show that one had become plain."""
    [work] = assemblies(LINUX, "neoverse-n1", "[built_in('runtime.thread_pool', 'work')]").values()
    atomics = set(re.findall(r"\t(ldap?r|stlr|ldadd\w*|swp\w*|stadd\w*)\t", work))
    assert atomics == {"ldar", "stlr", "ldaddal", "swpal"}


def test_every_kernel_that_the_engine_names_is_among_those_compiled_for_macos():
    sources = (x.read_text("utf-8") for x in (TESTS.parent / "engine").rglob("*.py"))
    pattern = r'built_in\(\s*"((?:cpu|planner|runtime)\.[\w.]+)",\s*"(\w+)"'
    named = {pair for source in sources for pair in re.findall(pattern, source)}
    assert named and named <= {routine.recipe[1][:2] for routine in cross.every_routine()}


@pytest.mark.slow
def test_every_built_in_kernel_compiles_for_macos():
    script = f"""
        from support.cross import *
        from thunkline import system
        system.C_FUSES = True
        retarget({MACOS!r}, "apple-m1")
        print(*{{routine.compile().code[:8].hex() for routine in every_routine()}})
    """
    assert run_python(script, cwd=TESTS, timeout=380) == "cffaedfe0c000001"  # Mach-O for arm64.
