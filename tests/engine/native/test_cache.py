"""The kernel cache, and the fingerprints that key users' kernels in it."""

import io
import subprocess
import sys
import textwrap
import time

import numba
import numpy as np
import pytest
from numba.extending import overload

import thunkline as tl
from support import run_python
from thunkline.engine.cli.command import main
from thunkline.engine.native import cache, compile_workers, loader, routines
from thunkline.engine.native.ffi import native
from thunkline.engine.native.fingerprint import fingerprint

ENTRY = b"\x7fELF\n code"


def test_an_entry_comes_back_unless_it_is_damaged(empty_cache):
    cache.write("key", ENTRY)
    assert cache.read("key") == ENTRY
    whole = (empty_cache / "key").read_bytes()
    (empty_cache / "other").write_bytes(whole)
    assert cache.read("other") is None
    for damaged in b"", whole[:-1], whole[:-1] + b"?":
        (empty_cache / "key").write_bytes(damaged)
        assert cache.read("key") is None


def test_a_cache_that_cannot_be_written_only_warns(empty_cache):
    empty_cache.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="cannot write the kernel cache"):
        cache.write("key", ENTRY)


@pytest.mark.linux
def test_the_cache_lies_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("THUNKLINE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "thunkline/kernels"


def test_a_kernel_typed_at_the_prompt_is_cached_and_numba_is_not_even_imported():
    script = """
        import sys, numpy as np, thunkline as tl

        @tl.kernel(outputs=tl.like)
        def triple(x, out):
            for i in range(len(x)):
                out[i] = 3 * x[i]

        print(tl.jit(lambda x: triple(x).sum())(np.ones(4)), "numba" in sys.modules)
    """
    assert run_python(script, stdin=True).startswith("12.0")
    assert run_python(script, stdin=True) == "12.0 False"


def test_a_cached_kernel_can_allocate_and_raise():
    script = """
        import os, numpy as np, thunkline as tl

        @tl.kernel(outputs=tl.like)
        def ordered(x, out):
            if len(x) > 3:
                raise ValueError("too long", len(x))
            out[:] = np.sort(np.sin(x) * 0 + x)

        if os.environ["WARM"]:
            tl.engine.native.loader._compile = None
        print(ordered(np.array([2.0, 1.0])))
        try:
            ordered(np.ones(4))
        except tl.ThunklineError as error:
            print(repr(error.__cause__))
    """
    for warm in "", "1":
        assert run_python(script, WARM=warm) == "[1. 2.]\nValueError('too long', 4)"


def define(source, **names):
    exec(source, names)
    return names["kernel"]


def test_a_redefined_kernel_runs_its_new_code():
    for value in 1, 2:
        kernel = define(f"def kernel(x): x[0] = {value}")
        x = np.zeros(1)
        tl.kernel(kernel, inplace="x")(x)
        assert x[0] == value


def test_the_fingerprint_follows_all_that_numba_freezes():
    def closure(value):
        return lambda x: x + value

    source = "def kernel(x): return [f(x) for _ in range(2)]"
    frozen = [1, 1.0, -0.0, 0.0, (1, 2), np.ones(2), np.zeros(2), np.float32(1), np.sin, np.cos]
    frozen += [
        numba.njit(closure(1)),
        numba.njit(closure(2)),
        numba.njit(fastmath=True)(closure(1)),
    ]
    prints = [fingerprint(define(source, f=value)) for value in frozen]
    assert len(set(prints)) == len(frozen)
    assert all(shareable for _, shareable in prints)
    assert prints == [fingerprint(define(source, f=value)) for value in frozen]


def test_what_cannot_be_described_stays_out_of_the_cache():
    def foreign(x):
        raise NotImplementedError

    overload(foreign)(lambda x: lambda x: x + 1)
    assert not fingerprint(lambda x: foreign(x))[1]


def test_a_helper_compiled_with_an_older_global_stays_out_of_the_cache():
    helper = numba.njit(define("def kernel(x): return x * factor", factor=2))
    helper(1.0)
    helper.py_func.__globals__["factor"] = 3
    assert not fingerprint(lambda x: helper(x))[1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_progress_bar_shows_only_on_a_terminal(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    unseen = np.random.default_rng().random()
    tl.kernel(lambda x: x.fill(unseen), inplace="x")(np.zeros(1))
    assert ("Compiling" in screen.getvalue()) == is_terminal


def test_a_compile_worker_fills_the_cache_with_what_this_process_would_compile(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("THUNKLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_workers, "available_cores", lambda: 2)
    source = "def kernel(block, begin, end):\n    return {}\n"
    wanted = [routines.generated("constant", source.format(n)) for n in range(8)]
    with compile_workers.compiling_in_parallel(wanted):
        for _ in range(1200):
            if cache.read(wanted[0].key):
                break
            time.sleep(0.1)
    monkeypatch.setattr(loader, "_compile", None)
    assert [native(routine)(0, 0, 0) for routine in wanted] == list(range(8))


WRITER = """
    import itertools, os, sys
    from thunkline.engine.native import cache

    print(flush=True)
    for number in itertools.count():
        cache.write("a" * 64, bytes([number % 256]) * 300_000)
"""


def test_writers_that_race_and_are_killed_leave_whole_entries_and_no_litter(
    empty_cache, monkeypatch
):
    command = [sys.executable, "-c", textwrap.dedent(WRITER)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    while not cache.entries():
        time.sleep(0.01)
    for writer in writers:
        for _ in range(50):
            code = cache.read("a" * 64)
            assert code == code[:1] * 300_000
        writer.kill()
        writer.communicate()
    assert cache.read("a" * 64) is not None
    (cache.cache_folder() / f"{'a' * 64}x1.draft").touch()
    monkeypatch.setattr(cache, "_DRAFT_SECONDS", -1)
    cache.prune(cache.most_bytes())
    assert [path.name for path in cache.cache_folder().iterdir()] == ["a" * 64]


@pytest.mark.posix
def test_a_full_disk_only_warns_and_leaves_nothing(tmp_path):
    script = """
        import os, resource, signal, warnings
        import numpy as np, thunkline as tl
        from thunkline.engine.native import routines
        from thunkline.engine.native.ffi import native

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with warnings.catch_warnings(record=True) as caught:
            seven = native(routines.generated("seven", "def kernel(a, b, c): return 7"))
        print(seven(0, 0, 0), "cannot write" in str(caught[0].message), os.listdir("."))
    """
    assert run_python(script, cwd=tmp_path, THUNKLINE_CACHE_DIR=tmp_path) == "7 True []"


def test_another_cpu_has_other_entries(monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    script = "from thunkline.engine.native import keys; print(keys.code_key(''))"
    features = "import llvmlite.binding as b; b.get_host_cpu_features = lambda: b.FeatureMap();"
    assert run_python(script) == run_python(script) != run_python(features + script)


@pytest.mark.posix
def test_the_cache_is_private_and_trusts_nothing_that_others_can_write(empty_cache):
    cache.write("a" * 64, b"code")
    [entry] = cache.entries()
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert cache.read("a" * 64) is None


def test_the_command_shows_and_clears_the_cache(empty_cache, capsys):
    cache.write("a" * 64, b"code")
    (notes := cache.cache_folder() / "notes.txt").touch()
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[1][:10], lines[3][:10]) == (
        str(notes.parent),
        "1 entries,",
        "0 entries,",
    )
    assert notes.exists()
