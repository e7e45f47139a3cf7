"""Weights that are mapped while their entries are overwritten. A fault would kill the process."""

from pathlib import Path

import pytest

from support import run_python

pytestmark = pytest.mark.linux

PRELUDE = """
    import os, signal, subprocess, threading, time
    from pathlib import Path
    import numpy as np
    from thunkline.engine.native import cache
    from thunkline.engine.store import weights

    def damage(command, path):
        path.chmod(0o600)  # Root would not have to.
        start = time.monotonic()
        subprocess.run(command.format(path), shell=True, check=True)
        assert time.monotonic() < start + 30, "the system had to end a lease"

    def is_shared(array):
        return f"{array.ctypes.data:x}-" in "".join(
            line for line in open("/proc/self/maps") if str(cache.cache_folder()) in line
        )

    def path_of(array):
        return cache.cache_folder() / weights.entry_of(array).key

    CUT, OVERWRITE = ": > {}", "dd if=/dev/zero of={} bs=4096 count=9 conv=notrunc status=none"
    numbers = np.arange(1 << 16)
"""


def run(script):
    return run_python(PRELUDE + script, cwd=Path(__file__).parents[2])


def test_a_model_keeps_its_results_while_its_cache_is_overwritten():
    script = """
    import thunkline as tl
    from support import floats
    from support.stateful_models import product

    x, first, second = floats(8, 256), floats(256, 256, seed=99), floats(256, 257, seed=99)
    found = []
    model = tl.load(product(first, second))
    expected, is_over = model(x), False

    def serve():
        while not is_over:
            found.append(np.array_equal(model(x), expected))

    (thread := threading.Thread(target=serve)).start()
    for number, path in enumerate(list(weights._entries)):
        damage([CUT, OVERWRITE][number % 2], path)
    is_over = True
    thread.join()
    weights.drop_idle_pages()
    again = tl.load(product(first, second))
    print(number, all(found), *(np.array_equal(f(x), expected) for f in (model, again)))
    """
    assert run(script) == "3 True True True"


@pytest.mark.usefixtures("empty_cache")
def test_only_the_overwritten_weight_stops_being_shared_and_no_signal_is_seen():
    script = """
    seen = []
    for number in signal.SIGIO, signal.SIGURG:
        signal.signal(number, lambda *arguments: seen.append(arguments))
    first, second = weights.keep(numbers), weights.keep(-numbers)
    assert is_shared(first) and path_of(first).stat().st_mode & 0o777 == 0o400
    damage(CUT, path_of(first))
    print(np.array_equal(first, numbers), is_shared(first), is_shared(second), seen)
    """
    assert run(script) == "True False True []"


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("parent", ["os.wait()", "os._exit(0)"])
def test_a_child_guards_what_it_has_inherited(parent):
    script = f"""
    kept = weights.keep(numbers)
    if os.fork():
        {parent}
    else:
        assert is_shared(kept)
        damage(OVERWRITE, path_of(kept))
    print(np.array_equal(kept, numbers))
    """
    assert set(run(script).split()) == {"True"}


@pytest.mark.usefixtures("empty_cache")
def test_an_entry_that_is_already_open_for_writing_is_copied():
    script = """
    (path := path_of(weights.keep(numbers))).chmod(0o600)
    with open(path, "r+b") as writer:
        kept = weights.keep(numbers)
        writer.truncate(0)
    print(np.array_equal(kept, numbers), weights.entry_of(kept) is not None)
    """
    assert run(script) == "True True"
