"""The script of `make gpu`, on a machine that need not have one."""

import importlib.metadata
import io
import sys

from support import gpu


def test_all_that_is_missing_is_named_at_once_and_nothing_runs(monkeypatch):
    def version(name, real=importlib.metadata.version):
        if name in ("blake3", "platformdirs"):
            raise importlib.metadata.PackageNotFoundError(name)
        return "0.61.2" if name == "numba" else real(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(gpu, "LIBRARIES", ["absent"])
    monkeypatch.setattr(gpu, "_loads", lambda name: False)
    monkeypatch.setenv("PATH", "")
    report = io.StringIO()
    assert gpu.run(["tests", "sanitizer"], report) == 1
    for text in (
        *("blake3>=1: not installed", "platformdirs>=4: not installed", "0.61.2 is installed"),
        *("libabsent: not found; set CUDA_HOME", "compute-sanitizer: not on", "WHEELS=DIR"),
    ):
        assert text in report.getvalue()
    assert "== tests" not in report.getvalue()


def test_each_stage_runs_though_one_fails_and_all_are_in_one_report(monkeypatch):
    stages = {"a": "print('first'); exit(3)", "b": "print('second')"}
    commands = {name: [sys.executable, "-c", code] for name, code in stages.items()}
    monkeypatch.setattr(gpu, "problems", lambda stages: [])
    monkeypatch.setattr(gpu, "describe_machine", lambda: "a machine")
    monkeypatch.setattr(gpu, "commands", lambda: commands)
    report = io.StringIO()
    assert gpu.run(["a", "b"], report) == 1
    lines = [line.partition(" in ")[0] for line in report.getvalue().splitlines()]
    assert lines[2:] == ["== a", "first", "== b", "second", "== Summary", "a: FAILED", "b: passed"]


def test_every_file_that_needs_a_gpu_is_run_with_the_driver_first():
    files = gpu.test_files()
    assert files[0].endswith("test_driver.py")
    assert all((gpu.ROOT / file).exists() for file in files)
    assert len(files) + len(gpu.NEED_NO_GPU) == len([*gpu.ROOT.glob("tests/engine/cuda/test_*")])
