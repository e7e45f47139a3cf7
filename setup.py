"""Adds a step to the build, which compiles the kernels that are the same for every graph."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
SCRIPT = """
from pathlib import Path
from thunkline.engine.native.prebuilding import build
build(Path({package!r}), only_host={editable})
"""


class BuildWithKernels(build_py):
    def find_package_modules(self, package, package_dir):
        modules = super().find_package_modules(package, package_dir)
        return [module for module in modules if module[:2] != ("thunkline", "setup")]

    def run(self):
        super().run()
        package = ROOT if self.editable_mode else Path(self.build_lib, "thunkline").resolve()
        script = SCRIPT.format(package=str(package), editable=self.editable_mode)
        # The root is the package, whatever its folder is called. Windows lets few users link to it.
        with tempfile.TemporaryDirectory() as parent:
            for name, _, source in self.find_all_modules():
                (folder := Path(parent, *name.split("."))).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, folder)
            path = os.pathsep.join(filter(None, [parent, os.environ.get("PYTHONPATH")]))
            environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
            subprocess.run([sys.executable, "-P", "-c", script], env=environment, check=True)


class WithMachineCode(Distribution):
    def has_ext_modules(self):
        """Tags a wheel with the platform and the release of Python that its kernels suit."""
        return True


setup(cmdclass={"build_py": BuildWithKernels}, distclass=WithMachineCode)
