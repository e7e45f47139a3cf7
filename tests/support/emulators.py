"""Runs tests for Arm Linux under QEMU, or for Windows under Wine, on x86-64 Linux.

    python -m support.emulators arm|windows [pytest's arguments, in place of the usual tests]

Python comes from conda-forge and the packages from PyPI, once. Every path has a space and an
accent. Emulation shows results, never speed.
"""

import configparser
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from support import models

ROOT = Path(__file__).resolve().parents[2]
PYTHON = "3.12"
TESTING = "huggingface_hub ml_dtypes onnx onnxruntime psutil pytest pytest-timeout scipy"
#: What both emulators run, of what lies under tests/.
COMMON = """
    test_system.py engine/api/test_kernels.py engine/lowering/test_shared_trips.py
    graph/libraries/test_draws.py jit_kernels/cpu/test_quantized.py
    engine/api/test_executable.py::test_ctrl_c_stops_a_long_call_between_tasks
    test_fuzzing.py::test_a_random_program_agrees_with_numpy
    test_fuzzing.py::test_random_idioms_agree_with_numpy
    test_fuzzing.py::test_random_source_agrees_with_python[0]
    test_models.py::test_minilm_agrees_without_the_rewriter
    test_models.py::test_ocr_agrees_at_any_size_and_stays_channels_last[classifier-sizes0]
    test_models.py::test_silero_streams_at_both_rates
"""
CPUINFO = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def require(program, *packages):
    """Installs a program from Debian's packages, unless it is there."""
    if not shutil.which(program):
        if not (packages and shutil.which("apt-get")):
            sys.exit(f"{program} is needed: install it, and put it on PATH")
        as_root = ["sudo"] if os.geteuid() else []
        run(*as_root, "apt-get", "update")
        run(*as_root, "apt-get", "install", "--yes", "--no-install-recommends", *packages)


class Emulator:
    """A Python of another platform, in a folder of its own, which imports this tree."""

    def __init__(self):
        self.folder = models.downloads() / f"{type(self).__name__} émulé"
        self.prefix = self.folder / "python"
        self.packages = self.prefix / self.site_packages

    def set_up(self):
        require(*self.program)
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg")
        wanted = [*setup["options"]["install_requires"].split(), *TESTING.split()]
        stamp, recipe = self.folder / "recipe", repr((PYTHON, wanted, self.conda))
        if not (stamp.exists() and stamp.read_text() == recipe):
            require("micromamba")
            shutil.rmtree(self.folder, ignore_errors=True)
            create = "micromamba", "create", "--quiet", "--yes", "--prefix", self.prefix
            channel = "--override-channels", "--channel=conda-forge"
            run(*create, *channel, f"python={PYTHON}", *self.conda)
            self.install(*wanted)
            self.adapt()
            stamp.write_text(recipe)
        (link := self.packages / "thunkline").unlink(missing_ok=True)
        link.symlink_to(ROOT)

    def install(self, *wanted):
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-compile"
        platforms = (f"--platform={tag}" for tag in self.wheel_tags)
        target = "--target", self.packages, f"--python-version={PYTHON}", *platforms
        run(*pip, "--only-binary=:all:", "--no-warn-conflicts", *target, *wanted)

    def environment(self):
        kept = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
        hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": HF_HUB_CACHE}
        return kept | hub | {"THUNKLINE_TEST_DOWNLOADS": str(models.downloads())}


class Arm(Emulator):
    """A Neoverse N1, as in Graviton 2, unless QEMU_CPU and NUMBA_CPU_FEATURES say otherwise."""

    program = "qemu-aarch64-static", "qemu-user-static"
    conda = "--platform=linux-aarch64", "libstdcxx", "sysroot_linux-aarch64>=2.28"
    wheel_tags = "manylinux2014_aarch64", "manylinux_2_27_aarch64", "manylinux_2_28_aarch64"
    site_packages = f"lib/python{PYTHON}/site-packages"
    tests = f"""{COMMON}
        engine/store/test_weights.py jit_kernels/cpu/test_products.py
        jit_kernels/compiler/test_functions.py::test_casts_match_numpy
        engine/store/test_mappings.py::test_an_entry_that_is_already_open_for_writing_is_copied
        test_cases.py::test_concurrent_calls_are_each_as_if_alone
        test_cases.py::test_a_forked_child_runs_and_exits[optimized]
    """

    def adapt(self):
        """A script stands for the executable, so that the tests can start new processes."""
        root, real = self.prefix / "aarch64-conda-linux-gnu/sysroot", f"python{PYTHON}"
        libraries = f"LD_LIBRARY_PATH={self.prefix / 'lib'}"
        qemu = shlex.join([self.program[0], "-L", str(root), "-E", libraries])
        (script := self.prefix / "bin/python").unlink()
        script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" "$(dirname "$0")/{real}" "$@"\n')
        script.chmod(0o755)
        # QEMU would show the host's, from which LLVM learns nothing and ONNX Runtime crashes.
        (root / "proc").mkdir(exist_ok=True)
        (root / "proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count()))))

    def python(self, *arguments):
        cpu = {"QEMU_CPU": "neoverse-n1"}
        path = f"PYTHONPATH={os.pathsep.join(sys.path)}"
        native = "env", "-u", "NUMBA_CPU_NAME", path, sys.executable, "-Pm", "support.cross"
        environment = cpu | self.environment() | {"THUNKLINE_TEST_COMPILER": shlex.join(native)}
        return subprocess.call([self.prefix / "bin/python", *arguments], env=environment, cwd=ROOT)


class Windows(Emulator):
    program = "wine", "wine", "wine64"
    conda = ("--platform=win-64",)
    wheel_tags = ("win_amd64",)
    site_packages = "Lib/site-packages"
    tests = f"""{COMMON}
        engine/cli engine/native engine/runtime/test_thread_pool.py engine/store/test_weights.py
        graph/numpy_api/test_library_calls.py jit_kernels/compiler/test_functions.py
        test_cases.py test_faults.py
        test_models.py::test_minilm_agrees_at_any_size_from_one_variant
    """

    def environment(self):
        wine = {"WINEPREFIX": str(self.folder / "wine"), "WINEDEBUG": "-all"}
        # NumPy needs Microsoft's C library, which conda-forge's Python brings. Wine's drivers would
        # make each `stat` ten times slower.
        overrides = {"WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedevice.exe="}
        return super().environment() | wine | overrides | {"LC_ALL": "C.UTF-8"}

    def adapt(self):
        """Wine 8 lacks what `_wmi` and `CopyFile2` call, and a DLL that later blake3 needs."""
        (self.prefix / "DLLs/_wmi.pyd").unlink()
        (self.packages / "sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2\n")
        self.install("blake3==0.4.1", "colorama")
        run("wine", "winecfg", "-v", "win10", env=self.environment())

    def python(self, *arguments):
        """Through pipes, since Python cannot open the other streams that Wine hands it."""
        environment = self.environment()
        command = "wine", self.prefix / "python.exe", *arguments
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=environment, cwd=ROOT, **pipes) as process:
            process.stdin.close()
            while chunk := process.stdout.read1():
                os.write(1, chunk)
        run("wineserver", "--wait", env=environment)
        return process.returncode


def main(name, *arguments):
    emulator = {"arm": Arm, "windows": Windows}[name]()
    emulator.set_up()
    # An emulator is told where the models are, and needs no network.
    for fetch in models.minilm, models.silero, models.rapidocr:
        fetch()
    with tempfile.TemporaryDirectory(prefix="données de ") as scratch:
        os.environ.setdefault("THUNKLINE_CACHE_DIR", f"{scratch}/cache")
        options = "--confcutdir=tests", f"--basetemp={scratch}/tests", "-pno:cacheprovider"
        chosen = arguments or [f"tests/{test}" for test in emulator.tests.split()]
        return emulator.python("-m", "pytest", *options, "-m", "not slow", *chosen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
