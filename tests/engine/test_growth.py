"""What grows with the number of arguments, or the size of one, grows no faster than it must."""

import cProfile
import pstats

import numpy as np
import pytest

import thunkline as tl
from support import assert_same
from thunkline.engine.native import cores


def descend(*arrays):
    for a, b in zip(arrays[::2], arrays[1::2], strict=True):
        a -= 0.1 * b


@pytest.mark.parametrize("function", [descend, lambda *arrays: np.concatenate(arrays)])
def test_compiling_takes_work_in_proportion_to_the_arguments(function, monkeypatch):
    monkeypatch.delenv("THUNKLINE_VERIFY")

    def calls(count):
        ours, theirs = ([np.full(i // 2 % 3 + 1, i / 8) for i in range(count)] for _ in range(2))
        with cProfile.Profile() as profile:
            result = tl.jit(function)(*ours)
        assert_same([result, ours], [function(*theirs), theirs])
        return pstats.Stats(profile).total_calls

    calls(4)
    assert calls(320) < 5 * calls(80)


def test_argmax_needs_no_working_memory():
    executable = tl.jit(lambda x: (x.argmax(), x.reshape(2, -1).argmin(1)))
    assert executable.memory(tl.desc(2**31, np.uint8))["cpu"] <= 128


@pytest.mark.parametrize("tree", ["cpu", "cpu,cpuacct"])
@pytest.mark.parametrize("limited", ["job", "job/task"])
def test_a_quota_on_a_nested_group_of_version_1_counts(tree, limited, tmp_path, monkeypatch):
    monkeypatch.setattr(cores.system, "allowed_cores", lambda: 8)
    for group in "", "job", "job/task":
        (folder := tmp_path / tree / group).mkdir()
        (folder / "cpu.cfs_quota_us").write_text("100000" if group == limited else "-1")
        (folder / "cpu.cfs_period_us").write_text("100000")
    (membership := tmp_path / "cgroup").write_text(f"5:memory:/other\n3:{tree}:/job/task\n")
    assert cores.available_cores(tmp_path, membership) == 1
