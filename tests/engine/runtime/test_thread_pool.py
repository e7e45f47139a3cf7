import pytest

from support import run_python
from thunkline.engine.native.cores import available_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_the_default_follows_the_affinity_mask_and_the_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("thunkline.base.system.allowed_cores", lambda: 8)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cores(tmp_path) == cores


def test_workers_start_for_large_tasks_only_then_sleep_and_are_joined_at_exit():
    script = """
        import atexit, threading, time
        atexit.register(lambda: print(threading.active_count()))
        import numpy as np, thunkline as tl

        double = tl.jit(lambda x: x * 2, threads=6)
        double(np.ones(100))
        print(threading.active_count())
        print(all(double(np.ones(1 << 19)).sum() == 1 << 20 for _ in range(200)))
        print(threading.active_count())
        lanes = tl.engine.runtime.frames._runtime().pool._rows
        while not lanes["asleep"][1:6].all():
            time.sleep(0.01)
    """
    assert run_python(script).split() == ["1", "True", "6", "1"]
